"""A diagnosis as people read it."""

import json
from collections.abc import Iterator

from sgl_eagle3.check.findings import USE_ANOTHER_HEAD
from sgl_eagle3.errors import shown
from sgl_eagle3.probe.diagnosis import WEAK, WINDOW, Change, Diagnosis


def render(diagnosis: Diagnosis, is_written: bool) -> str:
    return "\n".join([*_figures(diagnosis), "", *_conclusion(diagnosis, is_written)])


def _figures(found: Diagnosis) -> Iterator[str]:
    def row(label: str, declared: float | None, best: float | None) -> str:
        cells = ("-" if value is None else f"{value:.2f}" for value in (declared, best))
        return f"{label:<28}" + "".join(f"{cell:>10}" for cell in cells)

    yield f"{found.prompts} greedy answers, drafted by the head alone in chains of {found.steps}"
    yield f"{'':<28}{'declared':>10}{'at best':>10}"
    yield row("accept length", found.accept_length["declared"], found.accept_length["best"])
    declared = found.accept_length_by_context["declared"]
    for context, length in found.accept_length_by_context["best"].items():
        yield row(f"  from {context:,} tokens on", declared.get(context), length)
    rates = dict(enumerate(found.acceptance_by_position["declared"]))
    for position, rate in enumerate(found.acceptance_by_position["best"]):
        yield row(f"acceptance at position {position + 1}", rates.get(position), rate)
    if (long := found.long_context) and long.skipped:
        yield f"no window was tried on a long chat: {shown(long.skipped)}"
    elif long:
        yield f"accept length late in a chat of {long.tokens:,} tokens"
        for window, length in long.accept_length_by_window.items():
            yield f"{f'  with window {window}':<38}{length:>10.2f}"


def _conclusion(found: Diagnosis, is_written: bool) -> Iterator[str]:
    if found.verdict == "unrelated":
        yield "this head does not belong to this target"
        yield "  under every setting, it drafts as well from scrambled hidden states"
        yield f"  remedy: {USE_ANOTHER_HEAD}"
        return
    if wrong := [change for change in found.changes if change.setting != WINDOW]:
        yield "the config got these wrong:"
        yield from map(_describe, wrong)
    for change in found.changes[len(wrong) :]:
        yield "another window does better:"
        yield _describe(change)
    if not found.changes:
        yield "no other setting does better"
    if found.changes and not is_written:
        yield "  remedy: add --out DIR, and serve the head that it writes"
    if found.acceptance_by_position["best"][0] < WEAK:
        yield "even so the head is weak here, as one for a sibling model or other traffic would be"
        yield "  remedy: fine-tune it with `sgl-eagle3 train --from`"


def _describe(change: Change) -> str:
    best = shown(json.dumps(change.best))
    if change.gain is None:
        return f"  {change.setting}: unknown -> {best}"
    declared = shown(json.dumps(change.declared))
    return f"  {change.setting}: {declared} -> {best}  (accept length {change.gain:+.2f})"
