"""One engine's speed, its ratio to another's, and how far that can be trusted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sgl_eagle3.bench.rounds import Turn

Interval = tuple[float, float]
Clock = Callable[[Turn], tuple[int, float]]  # a turn's tokens, and the seconds that they took

_RESAMPLES = 2000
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
        speedup_interval=bootstrap(by_group(turns, clock), by_group(baseline, clock), np.divide),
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


def bootstrap(own: np.ndarray, others: np.ndarray, compare: np.ufunc) -> Interval | None:
    """A paired 95% interval on two pooled rates. Both are [sample, (numerator, denominator)]."""
    usable = (own > 0).all(1) & (others > 0).all(1)
    own, others = own[usable], others[usable]
    if len(own) < _FEWEST_SAMPLES_FOR_INTERVAL:
        return None
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(own), size=len(own)) for _ in range(_RESAMPLES))
    sums = np.array([(own[draw].sum(0), others[draw].sum(0)) for draw in draws])
    rates = sums[..., 0] / sums[..., 1]  # [resample, engine]
    low, high = np.percentile(compare(rates[:, 0], rates[:, 1]), [2.5, 97.5])
    return float(low), float(high)
