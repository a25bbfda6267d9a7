"""A comparison's result: the keys of `bench --json`, and the tables and notes that people read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sgl_eagle3.bench.contenders import OTHER, OURS, STOCK, describe_finding
from sgl_eagle3.bench.figures import Difference, Figures, HeadDifference, Speed
from sgl_eagle3.errors import printable
from sgl_eagle3.intervals import Interval
from sgl_eagle3.servers.client import GREEDY, Sampling

_FEWEST_REPEATS_FOR_MEDIANS = 3
_SPEED = ("tokens/s", "speedup\n(spread)")
_MEDIANS = ("tokens/s\n(range)", "speedup\n(range)")
_DETAILS = ("first\nms", "ms a\ntoken", "accept\nlength", "equal\noutputs")


@dataclass(frozen=True)
class TreeTrial:
    steps: int
    topk: int
    draft_tokens: int
    speedup: float | None = None  # None if the launch failed
    tokens_per_second: float | None = None
    plain_tokens_per_second: float | None = None  # side by side, each tree has its own baseline
    speedup_interval: Interval | None = None


@dataclass(frozen=True)
class StockShapeTrial:
    shape: str
    concurrency: int
    tokens_per_second: float
    speedup: float | None  # None unless plain decoding took turns with it

    def __str__(self) -> str:
        speedup = f" ({self.speedup:.2f}x)" if self.speedup else ""
        return f"{self.shape} {self.tokens_per_second:.1f} tokens/s{speedup}"


@dataclass(kw_only=True)
class Report:
    version: int = 1  # goes up when a key is removed or changes its meaning
    prompts: dict[str, int] = field(default_factory=dict)  # by kind of answer
    max_new_tokens: int
    repeats: int
    side_by_side: bool
    sampling: Sampling = GREEDY
    context_tokens: int = 0
    mean_prompt_tokens: float = 0  # with the context and the chat template
    replayed: int = 0  # requests with a log's own settings, where the flags give none
    recorded: bool = False
    rejected: list[str] = field(default_factory=list)  # why the baseline did, for each request
    results: list[Figures] = field(default_factory=list)  # the baseline first, at each load
    speculation: dict[str, dict[str, Any]] = field(default_factory=dict)  # from /server_info
    not_started: dict[str, str] = field(default_factory=dict)  # and why
    stock_trial: list[StockShapeTrial] = field(default_factory=list)
    stock_not_served: dict[str, str] = field(default_factory=dict)  # by shape, and why
    head_differences: list[HeadDifference] = field(default_factory=list)
    search: list[TreeTrial] = field(default_factory=list)
    best_flags: list[str] = field(default_factory=list)  # empty if no tree beat plain decoding

    @property
    def has_medians(self) -> bool:
        return self.repeats >= _FEWEST_REPEATS_FOR_MEDIANS

    def headline(self, server: str) -> list[Figures]:
        """At each concurrency. Looping answers count only if there are no others."""
        kind = self.results[0].answers
        return [each for each in self.results if (each.server, each.answers) == (server, kind)]


def print_report(report: Report, console: Console) -> None:
    for kind in report.prompts:
        for table in _tables(report, kind):
            console.print(table)
    for notes in (_method, _acceptance, _stock_trial, _faults, _heads, _search):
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
    compared = figures.outputs - figures.sampled_outputs
    return [
        f"{figures.first_token_ms:.0f}",
        f"{figures.per_token_ms:.1f}" if figures.per_token_ms else "-",
        f"{figures.accept_length:.2f}" if figures.accept_length else "-",
        "-" if figures.equal_outputs is None else f"{figures.equal_outputs}/{compared}",
    ]


def _method(report: Report) -> Iterator[str]:
    order = "in turns" if report.side_by_side else "one after the other"
    length = f"up to {report.max_new_tokens} new tokens each"
    logged = f"{report.replayed} requests as logged, but for your flags"
    yield f"{logged if report.replayed else report.sampling}, {length}; the servers ran {order}."
    if any(figures.sampled_outputs for figures in report.results):
        alike = "each server wrote as many tokens" + ", schemas allowing" * bool(report.replayed)
        yield f"Sampled answers differ, so they are not compared; {alike}."
    if report.recorded:
        yield "A recording holds no sampling or schemas. Give --temperature if your users sample."
    if report.rejected:
        yield f"Left out {len(report.rejected)} requests. Of the first, {report.rejected[0]}"
    if report.context_tokens:
        mean = f"{report.mean_prompt_tokens:.0f} in all on average"
        yield f"Each prompt had {report.context_tokens} tokens of earlier context, and {mean}."
    if max(figures.concurrency for figures in report.results) > next(iter(report.prompts.values())):
        yield "Where the concurrency exceeds the prompts, copies of them share the prefix cache."


def _acceptance(report: Report) -> Iterator[str]:
    for server in dict.fromkeys(figures.server for figures in report.results):
        if rates := report.headline(server)[0].acceptance_by_position:
            yield f"Acceptance by position, {server}: {' '.join(f'{rate:.2f}' for rate in rates)}"


def _stock_trial(report: Report) -> Iterator[str]:
    for concurrency in dict.fromkeys(each.concurrency for each in report.stock_trial):
        outcomes = (str(each) for each in report.stock_trial if each.concurrency == concurrency)
        yield f"Trial of {STOCK}, {concurrency} in flight: {'; '.join(outcomes)}"
    if STOCK not in report.not_started:
        for shape, cause in report.stock_not_served.items():
            yield f"The {STOCK} server could not serve {shape}: {cause}"


def _faults(report: Report) -> Iterator[str]:
    for server, cause in report.not_started.items():
        yield f"The {server} server did not start: {cause}"
    for server, state in report.speculation.items():
        if state["mode"] != "graph":
            yield f"The {server} server drafted without graphs."
        yield from map(describe_finding, state["findings"])


def _heads(report: Report) -> Iterator[str]:
    if not report.head_differences:
        return
    for each in report.head_differences:
        yield f"HEAD against the {OTHER}, {each.answers} answers, {each.concurrency} in flight:"
        if each.accept_length:
            yield f"  accept length {_difference(each.accept_length, digits=2)}"
        yield f"  tokens/s {_difference(each.tokens_per_second, digits=1)}"
    own, other = (report.headline(server)[0].shape for server in (OURS, OTHER))
    if own != other:
        yield f"HEAD drafted {own}, and the {OTHER} {other}. Launch flags can fix one shape."
    if any(state.get("lookup") or state.get("governor") for state in report.speculation.values()):
        yield "For the heads alone, add --eagle3-lookup off --eagle3-governor off."


def _difference(of: Difference, digits: int) -> str:
    text = f"{of.head:.{digits}f} against {of.other:.{digits}f}: {of.difference:+.{digits}f}"
    if of.interval is None:
        return f"{text}, from too few prompts for an interval"
    low, high = of.interval
    verdict = ", no clear difference" if low <= 0 <= high else ""
    return f"{text} (95%: {low:+.{digits}f} to {high:+.{digits}f}){verdict}"


def _search(report: Report) -> Iterator[str]:
    for trial in report.search:
        outcome = "failed"
        if trial.speedup:
            speeds = f"{trial.tokens_per_second:.1f} tokens/s against plain's"
            outcome = f"{speeds} {trial.plain_tokens_per_second:.1f}, {trial.speedup:.2f}x"
        if trial.speedup_interval:
            outcome += " (95%: {:.2f} to {:.2f})".format(*trial.speedup_interval)
        yield f"Steps {trial.steps}, topk {trial.topk}, {trial.draft_tokens} tokens: {outcome}"
    if report.best_flags:
        yield f"Fastest: {' '.join(report.best_flags)}"
        best = max(report.search, key=lambda trial: trial.speedup or 0)
        if not best.speedup_interval or best.speedup_interval[0] <= 1:
            yield "Its lead over plain decoding may be noise; more prompts would tell."
    elif report.search:
        yield "No tree was faster than plain decoding."
