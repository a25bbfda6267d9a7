"""From one engine's timed turns to its row of figures."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgl_eagle3.bench.rounds import Turn
from sgl_eagle3.bench.speed import Speed, decode_clock, rate, speed_of
from sgl_eagle3.servers.client import Answer, Completion


@dataclass(frozen=True)
class Figures(Speed):
    server: str
    answers: str  # ordinary or looping
    concurrency: int
    decode: Speed | None
    first_token_ms: float
    per_token_ms: float | None
    accept_length: float | None
    acceptance_by_position: list[float]
    tokens: int
    outputs: int
    equal_outputs: int | None  # None for sampled answers
    shape: str | None = None  # of its drafts


def summarize(
    turns: Sequence[Turn], baseline: Sequence[Turn], kind: str, concurrency: int
) -> Figures:
    """Both lists hold one engine's turns at the same load."""
    answers, expected = answers_of(turns), answers_of(baseline)
    decodes = _decodes(turns) and _decodes(baseline)
    later = [
        (each.seconds - each.first_token_seconds) / (len(each.token_ids) - 1)
        for each in answers
        if len(each.token_ids) > 1
    ]
    return Figures(
        **vars(speed_of(turns, baseline)),
        server=turns[0].engine,
        answers=kind,
        concurrency=concurrency,
        decode=speed_of(turns, baseline, decode_clock) if decodes else None,
        first_token_ms=1000 * float(np.median([each.first_token_seconds for each in answers])),
        per_token_ms=1000 * float(np.median(later)) if later else None,
        accept_length=accept_length(answers),
        acceptance_by_position=_acceptance_by_position(answers),
        tokens=sum(turn.tokens for turn in turns),
        outputs=len(answers),
        equal_outputs=sum(
            a.token_ids == b.token_ids for a, b in zip(answers, expected, strict=True)
        ),
    )


def answers_of(turns: Sequence[Turn]) -> list[Answer]:
    return [answer for turn in turns for answer in turn.answers]


def _decodes(turns: Sequence[Turn]) -> bool:
    """Whether every pass has tokens after the first to time."""
    passes = ([t for t in turns if t.repeat == n] for n in {turn.repeat for turn in turns})
    return all(rate(each, decode_clock) for each in passes)


def accept_length(answers: Sequence[Completion]) -> float | None:
    """Tokens per verification, pooled so that short answers do not weigh more."""
    verified = [each for each in answers if each.verify_steps]
    steps = sum(each.verify_steps for each in verified)
    # An answer's first token comes from the prefill.
    return sum(len(each.token_ids) - 1 for each in verified) / steps if steps else None


def _acceptance_by_position(answers: Sequence[Answer]) -> list[float]:
    """Of the steps that accepted all drafts before a position, the share that accepted it too."""
    columns = itertools.zip_longest(*(each.steps_by_accepted for each in answers), fillvalue=0)
    counts = [sum(column) for column in columns]
    reached = [sum(counts[position:]) for position in range(len(counts))]
    return [after / before for before, after in itertools.pairwise(reached) if before]
