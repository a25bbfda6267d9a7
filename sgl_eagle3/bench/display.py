"""A comparison as people read it: the wait for the servers, and the table of figures."""

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from sgl_eagle3.bench.figures import Figures
from sgl_eagle3.bench.pair import Pair, describe_finding
from sgl_eagle3.bench.report import Report
from sgl_eagle3.errors import printable

_COLUMNS = (
    "concurrency",
    "plain\ntokens/s",
    "EAGLE3\ntokens/s",
    "speedup\n(95% interval)",
    "accept\nlength",
    "equal\noutputs",
)


def wait_visibly(pair: Pair) -> None:
    console = Console(stderr=True)
    console.print("Starting a plain and an EAGLE3 server. This can take a few minutes.")
    columns = (SpinnerColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        progress.add_task("", total=None)
        pair.wait_until_ready()


def print_report(report: Report, console: Console) -> None:
    table = Table(box=SIMPLE_HEAD)
    for heading in _COLUMNS:
        table.add_column(heading, justify="right")
    for figures in report.results:
        table.add_row(*_cells(figures))
    console.print(table)
    for note in _notes(report):
        console.print(Text(printable(note)), soft_wrap=True)


def _cells(figures: Figures) -> list[str]:
    speedup = f"{figures.speedup:.2f}x"
    if figures.speedup_interval:
        speedup += " ({:.2f}-{:.2f})".format(*figures.speedup_interval)
    return [
        str(figures.concurrency),
        f"{figures.plain_tokens_per_second:.1f}",
        f"{figures.eagle3_tokens_per_second:.1f}",
        speedup,
        f"{figures.accept_length:.2f}" if figures.accept_length else "-",
        f"{figures.equal_outputs}/{figures.outputs}",
    ]


def _notes(report: Report) -> list[str]:
    notes = [
        f"Prompts: {report.prompts}, greedy, up to {report.max_new_tokens} new tokens each. "
        f"Drafting mode: {report.mode}."
    ]
    for figures in report.results:
        if report.repeats > 1:
            speedups = ", ".join(f"{each:.2f}x" for each in figures.speedup_per_repeat)
            notes.append(f"Speedup per repeat at concurrency {figures.concurrency}: {speedups}")
        if figures.concurrency > report.prompts:
            notes.append(
                f"Concurrency {figures.concurrency} exceeds the number of prompts, so its batch "
                "holds copies that share the prefix cache."
            )
    return notes + [describe_finding(finding) for finding in report.findings]
