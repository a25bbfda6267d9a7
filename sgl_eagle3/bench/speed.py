"""One engine's speed, its ratio to another's, and how far that can be trusted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sgl_eagle3.bench.rounds import Turn
from sgl_eagle3.intervals import Interval, bootstrap

Clock = Callable[[Turn], tuple[int, float]]  # a turn's tokens, and the seconds that they took

_FEWEST_SAMPLES_FOR_INTERVAL = 4


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    speedup: float
    speedup_interval: Interval | None
    tokens_per_second_per_repeat: list[float]
    speedup_per_repeat: list[float]
    median_tokens_per_second: float
    median_speedup: float


def wall_clock(turn: Turn) -> tuple[int, float]:
    return turn.tokens, turn.seconds


def decode_clock(turn: Turn) -> tuple[int, float]:
    """What one request sees after its first token."""
    seconds = sum(answer.seconds - answer.first_token_seconds for answer in turn.answers)
    return turn.tokens - len(turn.answers), seconds


def speed_of(turns: Sequence[Turn], baseline: Sequence[Turn], clock: Clock = wall_clock) -> Speed:
    """Both lists hold one engine's turns at the same load."""
    repeats = sorted({turn.repeat for turn in turns})
    own, others = (
        np.array([rate([t for t in side if t.repeat == n], clock) for n in repeats])
        for side in (turns, baseline)
    )
    return Speed(
        tokens_per_second=rate(turns, clock),
        speedup=rate(turns, clock) / rate(baseline, clock),
        speedup_interval=paired_interval(
            by_group(turns, clock), by_group(baseline, clock), np.divide
        ),
        tokens_per_second_per_repeat=own.tolist(),
        speedup_per_repeat=(own / others).tolist(),
        median_tokens_per_second=float(np.median(own)),
        median_speedup=float(np.median(own / others)),
    )


def rate(turns: Sequence[Turn], clock: Clock = wall_clock) -> float:
    tokens, seconds = map(sum, zip(*map(clock, turns), strict=True))
    return tokens / seconds if seconds else 0


def by_group(turns: Sequence[Turn], clock: Clock = wall_clock) -> np.ndarray:
    """[group, (tokens, seconds)]. The repeats of a group are not independent, and stay together."""
    totals = np.zeros((1 + max(turn.group for turn in turns), 2))
    for turn in turns:
        totals[turn.group] += clock(turn)
    return totals


def paired_interval(own: np.ndarray, others: np.ndarray, compare: np.ufunc) -> Interval | None:
    """On two pooled rates. Both are [sample, (numerator, denominator)]."""
    pairs = np.hstack([own, others])
    pairs = pairs[(pairs > 0).all(1)]
    if len(pairs) < _FEWEST_SAMPLES_FOR_INTERVAL:
        return None
    return bootstrap(pairs, lambda a, per_a, b, per_b: compare(a / per_a, b / per_b))
