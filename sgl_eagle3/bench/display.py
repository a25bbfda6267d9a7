"""A comparison as people read it: tables of figures, and then notes."""

from collections.abc import Callable, Iterator, Sequence

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sgl_eagle3.bench.contenders import OURS, STOCK
from sgl_eagle3.bench.figures import Figures
from sgl_eagle3.bench.notes import notes
from sgl_eagle3.bench.report import Report
from sgl_eagle3.bench.speed import Speed
from sgl_eagle3.errors import printable

_SPEED = ("tokens/s", "speedup\n(spread)")
_MEDIANS = ("tokens/s\n(range)", "speedup\n(range)")
_DETAILS = ("first\nms", "ms a\ntoken", "accept\nlength", "equal\noutputs")


def print_report(report: Report, console: Console) -> None:
    for kind in report.prompts:
        for table in _tables(report, kind):
            console.print(table)
    for note in notes(report):
        console.print(Text(printable(note)), soft_wrap=True)


def _tables(report: Report, kind: str) -> Iterator[Table]:
    rows = [figures for figures in report.results if figures.answers == kind]

    def pooled(figures: Figures, speed: Speed) -> list[str]:
        spread = speed.speedup_interval or speed.speedup_per_repeat
        return [f"{speed.tokens_per_second:.1f}", ratio(figures, speed.speedup, spread)]

    def medians(figures: Figures, speed: Speed) -> list[str]:
        speeds = speed.tokens_per_second_per_repeat
        return [
            f"{speed.median_tokens_per_second:.1f} ({min(speeds):.1f}-{max(speeds):.1f})",
            ratio(figures, speed.median_speedup, speed.speedup_per_repeat),
        ]

    def ratio(figures: Figures, value: float, spread: Sequence[float]) -> str:
        has_spread = len(spread) > 1 and figures.server != rows[0].server
        return f"{value:.2f}x" + (f" ({min(spread):.2f}-{max(spread):.2f})" if has_spread else "")

    title = f"Prompts with {kind} answers: {report.prompts[kind]}"
    yield _table(title, _SPEED + _DETAILS, rows, lambda row: pooled(row, row) + _details(row))
    headings, cells, title = _SPEED, pooled, "Decoding alone, for one request"
    if report.has_medians:
        passes = f"median of {report.repeats} passes"
        headings, cells, title = _MEDIANS, medians, f"{title}: the {passes}"
        yield _table(f"The {passes}", headings, rows, lambda row: medians(row, row))
    if report.context_tokens:
        yield _table(title, headings, rows, lambda r: cells(r, r.decode) if r.decode else ["-"] * 2)


def _table(
    title: str,
    headings: Sequence[str],
    rows: Sequence[Figures],
    cells: Callable[[Figures], list[str]],
) -> Table:
    table = Table(
        Column("server", overflow="fold", min_width=len(OURS)),
        *(Column(heading, justify="right", no_wrap=True) for heading in ("in\nflight", *headings)),
        box=SIMPLE_HEAD,
        padding=(0, 0, 0, 1),
        title=title,
        title_justify="left",
    )
    for row in rows:
        name = f"{STOCK} {row.shape}" if row.server == STOCK and row.shape else row.server
        table.add_row(Text(printable(name)), str(row.concurrency), *cells(row))
    return table


def _details(figures: Figures) -> list[str]:
    return [
        f"{figures.first_token_ms:.0f}",
        f"{figures.per_token_ms:.1f}" if figures.per_token_ms else "-",
        f"{figures.accept_length:.2f}" if figures.accept_length else "-",
        "-" if figures.equal_outputs is None else f"{figures.equal_outputs}/{figures.outputs}",
    ]
