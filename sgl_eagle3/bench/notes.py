"""The lines under a comparison's tables."""

from collections.abc import Iterator

from sgl_eagle3.bench.contenders import OTHER, OURS, STOCK, describe_finding
from sgl_eagle3.bench.heads import Difference
from sgl_eagle3.bench.report import Report


def notes(report: Report) -> Iterator[str]:
    for part in (_method, _acceptance, _stock_trial, _faults, _heads, _search):
        yield from part(report)


def _method(report: Report) -> Iterator[str]:
    order = "in turns" if report.side_by_side else "one after the other"
    length = f"up to {report.max_new_tokens} new tokens each"
    yield f"{report.sampling}, {length}; the servers ran {order}."
    if not report.sampling.is_greedy:
        yield "Sampled answers differ, so they are not compared; each server wrote as many tokens."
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
        outcomes = (
            f"{each.shape} {_speed(each.tokens_per_second, each.speedup)}"
            for each in report.stock_trial
            if each.concurrency == concurrency
        )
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


def _speed(tokens_per_second: float, speedup: float | None) -> str:
    return f"{tokens_per_second:.1f} tokens/s" + (f" ({speedup:.2f}x)" if speedup else "")
