"""From a search to what the user is told."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from sgl_eagle3.model.acceptance import Round, accept_length, by_position
from sgl_eagle3.probe.candidate import Candidate
from sgl_eagle3.probe.long_chat import LongChat, NoLongChat
from sgl_eagle3.probe.scoring import Scorer
from sgl_eagle3.probe.search import LEAST_GAIN, Search
from sgl_eagle3.probe.subject import Subject
from sgl_eagle3.probe.texts import Text
from sgl_eagle3.probe.window import LongContext, find_window, name_of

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


def _by_context(rounds: Sequence[Round]) -> dict[int, float]:
    ranges = defaultdict(list)
    for each in sorted(rounds, key=lambda each: each.context):
        ranges[_CONTEXT_EDGES[bisect.bisect(_CONTEXT_EDGES, each.context) - 1]].append(each)
    return {at: accept_length(some) for at, some in ranges.items() if len(some) >= _FEWEST_ROUNDS}
