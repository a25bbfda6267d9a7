"""From timed turns to speeds, their ratio and how far it can be trusted."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgl_eagle3.bench.rounds import Turn
from sgl_eagle3.servers.client import Answer, Completion

_RESAMPLES = 2000
_FEWEST_GROUPS_FOR_INTERVAL = 4


@dataclass(frozen=True)
class Figures:
    server: str
    answers: str  # ordinary or looping
    concurrency: int
    tokens_per_second: float
    speedup: float
    speedup_interval: tuple[float, float] | None
    speedup_per_repeat: list[float]
    first_token_ms: float
    per_token_ms: float | None
    accept_length: float | None
    acceptance_by_position: list[float]
    outputs: int
    equal_outputs: int


def summarize(
    turns: Sequence[Turn], baseline: Sequence[Turn], kind: str, concurrency: int
) -> Figures:
    """Both lists hold one engine's turns at the same load."""
    answers, expected = _answers(turns), _answers(baseline)
    repeats = sorted({turn.repeat for turn in turns})
    later = [
        (each.seconds - each.first_token_seconds) / (len(each.token_ids) - 1)
        for each in answers
        if len(each.token_ids) > 1
    ]
    return Figures(
        server=turns[0].engine,
        answers=kind,
        concurrency=concurrency,
        tokens_per_second=_speed(turns),
        speedup=_speed(turns) / _speed(baseline),
        speedup_interval=_speedup_interval(turns, baseline),
        speedup_per_repeat=[_speed(turns, n) / _speed(baseline, n) for n in repeats],
        first_token_ms=1000 * float(np.median([each.first_token_seconds for each in answers])),
        per_token_ms=1000 * float(np.median(later)) if later else None,
        accept_length=accept_length(answers),
        acceptance_by_position=_acceptance_by_position(answers),
        outputs=len(answers),
        equal_outputs=sum(
            a.token_ids == b.token_ids for a, b in zip(answers, expected, strict=True)
        ),
    )


def _answers(turns: Sequence[Turn]) -> list[Answer]:
    return [answer for turn in turns for answer in turn.answers]


def _speed(turns: Sequence[Turn], repeat: int | None = None) -> float:
    chosen = [turn for turn in turns if repeat in (None, turn.repeat)]
    return sum(turn.tokens for turn in chosen) / sum(turn.seconds for turn in chosen)


def _speedup_interval(
    turns: Sequence[Turn], baseline: Sequence[Turn]
) -> tuple[float, float] | None:
    """A 95% bootstrap interval. The repeats of a group are not independent, and stay together."""
    groups = 1 + max(turn.group for turn in turns)
    if groups < _FEWEST_GROUPS_FOR_INTERVAL:
        return None
    totals = np.zeros((groups, 2, 2))  # [group, engine, (tokens, seconds)]
    for pair in zip(baseline, turns, strict=True):
        totals[pair[0].group] += [(turn.tokens, turn.seconds) for turn in pair]
    generator = np.random.default_rng(0)
    sums = np.array([generator.choice(totals, groups).sum(0) for _ in range(_RESAMPLES)])
    speeds = sums[..., 0] / sums[..., 1]  # [resample, engine]
    low, high = np.percentile(speeds[:, 1] / speeds[:, 0], [2.5, 97.5])
    return float(low), float(high)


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
