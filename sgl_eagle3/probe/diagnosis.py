"""From a search to what the user is told."""

import bisect
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import USE_ANOTHER_HEAD
from sgl_eagle3.model.acceptance import Rounds, accept_length, by_position
from sgl_eagle3.probe.scoring import Candidate, Scorer
from sgl_eagle3.probe.search import LEAST_GAIN, LongContext, Search, find_window, name_of
from sgl_eagle3.probe.subject import Subject
from sgl_eagle3.probe.texts import LongChat, NoLongChat, Text

WEAK = 0.3  # acceptance at the first position
WINDOW = "recommended_window"

_CONTEXT_EDGES = (0, 64, 128, 256, 512, 1024, 2048)
_FEWEST_ROUNDS = 20  # in a range of contexts that is reported

Verdict = Literal["ok", "corrected", "unrelated"]
ReadLongChat = Callable[[tuple[int, ...]], LongChat]  # at these taps


@dataclass(frozen=True)
class Change:
    setting: str
    declared: Any  # None for the taps of a head that cannot be served as it is
    best: Any
    gain: float | None  # the accept length that is lost without this change alone


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """The dictionaries have the keys `declared` and `best`."""

    version: int = 1
    verdict: Verdict
    steps: int
    prompts: int
    accept_length: dict[str, float | None]
    acceptance_by_position: dict[str, list[float]]
    accept_length_by_context: dict[str, dict[int, float]]  # by each range's first length
    long_context: LongContext | None = None
    changes: list[Change]
    reading: Candidate = field(repr=False)


def diagnose(
    subject: Subject,
    scorer: Scorer,
    texts: Sequence[Text],
    steps: int,
    on_score: Callable[[], None] = lambda: None,
    read_long_chat: ReadLongChat | None = None,
) -> Diagnosis:
    def length(candidate: Candidate) -> float:
        return accept_length(scorer.rounds(candidate, texts, steps))

    # norm_output shows only from the second step on.
    search = Search(scorer, subject.options, texts, max(2, steps), on_score)
    declared = Candidate.of(subject.plan)
    found = search.best(declared)
    start = declared if subject.is_servable else declared.but(taps=found.taps)
    best = search.confirmed(found, start)
    first_acceptance = by_position(scorer.rounds(best, texts, steps), 1)[0]
    is_related = first_acceptance >= WEAK or search.uses_the_target(best)
    if not is_related or length(best) < LEAST_GAIN * length(start):
        best = start

    changes = [
        Change(name, was, getattr(best, name), length(best) - length(best.but(**{name: was})))
        for name, was in vars(start).items()
        if was != getattr(best, name)
    ]
    if is_related and not subject.is_servable:
        changes.insert(0, Change("taps", None, best.taps, None))
    long_context = None
    if is_related and read_long_chat:
        try:
            chat = read_long_chat(best.taps)
        except NoLongChat as reason:
            long_context = LongContext(skipped=str(reason))
        else:
            window, long_context = find_window(scorer, best, chat, texts, steps, on_score)
            was, best = best, best.but(recommended_window=window)
            if best != was:
                changes.append(_window_change(was, best, long_context, length))
    rounds = {
        "declared": scorer.rounds(declared, texts, steps) if subject.is_servable else [],
        "best": scorer.rounds(best, texts, steps),
    }
    return Diagnosis(
        verdict="unrelated" if not is_related else "corrected" if changes else "ok",
        steps=steps,
        prompts=len(texts),
        accept_length={key: accept_length(r) if r else None for key, r in rounds.items()},
        acceptance_by_position={k: by_position(r, steps) if r else [] for k, r in rounds.items()},
        accept_length_by_context={key: _by_context(r) for key, r in rounds.items()},
        long_context=long_context,
        changes=changes,
        reading=best,
    )


def _window_change(
    was: Candidate, best: Candidate, late: LongContext, early: Callable[[Candidate], float]
) -> Change:
    """Its gain is in the long chat, or else on the prompts that the declared window harms."""
    old, new = was.recommended_window, best.recommended_window
    lengths = late.accept_length_by_window
    gain = max(lengths[name_of(new)] - lengths[name_of(old)], early(best) - early(was))
    return Change(WINDOW, old, new, gain)


def _by_context(texts: Rounds) -> dict[int, float]:
    ranges = defaultdict(list)
    for each in sorted(chain(*texts), key=lambda each: each.context):
        ranges[_CONTEXT_EDGES[bisect.bisect(_CONTEXT_EDGES, each.context) - 1]].append(each)
    return {at: accept_length([some]) for at, some in ranges.items() if len(some) >= _FEWEST_ROUNDS}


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
        yield f"no window was tried on a long chat: {sanitized(long.skipped)}"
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
    best = sanitized(json.dumps(change.best))
    if change.gain is None:
        return f"  {change.setting}: unknown -> {best}"
    declared = sanitized(json.dumps(change.declared))
    return f"  {change.setting}: {declared} -> {best}  (accept length {change.gain:+.2f})"
