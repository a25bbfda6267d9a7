"""A comparison as people read it: the wait for the servers, and the table of figures."""

import contextlib
from collections.abc import Iterator, Sequence

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from sgl_eagle3.bench.contenders import OURS, describe_finding
from sgl_eagle3.bench.figures import Figures
from sgl_eagle3.bench.report import Report
from sgl_eagle3.errors import printable

_COLUMNS = (
    "in\nflight",
    "tokens/s",
    "speedup\n(spread)",
    "first\nms",
    "ms a\ntoken",
    "accept\nlength",
    "equal\noutputs",
)


@contextlib.contextmanager
def waiting_for(names: Sequence[str]) -> Iterator[None]:
    console = Console(stderr=True)
    console.print(Text(f"Starting {', '.join(names)}. This can take a few minutes."))
    columns = (SpinnerColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        progress.add_task("", total=None)
        yield


def print_report(report: Report, console: Console) -> None:
    for kind, count in report.prompts.items():
        columns = (Column(heading, justify="right", no_wrap=True) for heading in _COLUMNS)
        table = Table(
            Column("server", overflow="fold", min_width=len(OURS)),
            *columns,
            box=SIMPLE_HEAD,
            padding=(0, 0, 0, 1),
            title=f"Prompts with {kind} answers: {count}",
            title_justify="left",
        )
        for figures in report.results:
            if figures.answers == kind:
                table.add_row(Text(printable(figures.server)), *_cells(figures, report))
        console.print(table)
    for note in _notes(report):
        console.print(Text(printable(note)), soft_wrap=True)


def _cells(figures: Figures, report: Report) -> list[str]:
    speedup = f"{figures.speedup:.2f}x"
    spread = figures.speedup_interval or figures.speedup_per_repeat
    if len(spread) > 1 and figures.server != report.results[0].server:
        speedup += f" ({min(spread):.2f}-{max(spread):.2f})"
    return [
        str(figures.concurrency),
        f"{figures.tokens_per_second:.1f}",
        speedup,
        f"{figures.first_token_ms:.0f}",
        f"{figures.per_token_ms:.1f}" if figures.per_token_ms else "-",
        f"{figures.accept_length:.2f}" if figures.accept_length else "-",
        f"{figures.equal_outputs}/{figures.outputs}",
    ]


def _notes(report: Report) -> Iterator[str]:
    order = "in turns" if report.side_by_side else "one after the other"
    yield f"Greedy, up to {report.max_new_tokens} new tokens each; the servers ran {order}."
    for server in dict.fromkeys(figures.server for figures in report.results):
        if rates := report.headline(server)[0].acceptance_by_position:
            yield f"Acceptance by position, {server}: {' '.join(f'{rate:.2f}' for rate in rates)}"
    if max(figures.concurrency for figures in report.results) > next(iter(report.prompts.values())):
        yield "Where the concurrency exceeds the prompts, copies of them share the prefix cache."
    for server, cause in report.not_started.items():
        yield f"The {server} server did not start: {cause}"
    for server, state in report.speculation.items():
        if state["mode"] != "graph":
            yield f"The {server} server drafted without graphs."
        yield from map(describe_finding, state["findings"])
    for trial in report.search:
        outcome = f"{trial.speedup:.2f}x" if trial.speedup else "failed"
        yield f"Steps {trial.steps}, topk {trial.topk}, {trial.draft_tokens} tokens: {outcome}"
    if report.best_flags:
        yield f"Fastest: {' '.join(report.best_flags)}"
