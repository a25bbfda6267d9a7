"""From timed rounds to speeds, their ratio and how far it can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgl_eagle3.bench.rounds import Round, Turn

_RESAMPLES = 2000
_FEWEST_BATCHES_FOR_INTERVAL = 4


@dataclass(frozen=True)
class Figures:
    concurrency: int
    plain_tokens_per_second: float
    eagle3_tokens_per_second: float
    speedup: float
    speedup_interval: tuple[float, float] | None
    speedup_per_repeat: list[float]
    accept_length: float | None
    outputs: int
    equal_outputs: int


def summarize(rounds: Sequence[Round]) -> Figures:
    plain, eagle3 = [each.plain for each in rounds], [each.eagle3 for each in rounds]
    repeats = sorted({each.repeat for each in rounds})
    return Figures(
        concurrency=len(plain[0].completions),
        plain_tokens_per_second=tokens_per_second(plain),
        eagle3_tokens_per_second=tokens_per_second(eagle3),
        speedup=speedup(plain, eagle3),
        speedup_interval=speedup_interval(plain, eagle3, [each.batch for each in rounds]),
        speedup_per_repeat=[_speedup_in_repeat(rounds, repeat) for repeat in repeats],
        accept_length=_accept_length(eagle3),
        outputs=sum(len(turn.completions) for turn in plain),
        equal_outputs=count_equal(plain, eagle3),
    )


def tokens_per_second(turns: Sequence[Turn]) -> float:
    return sum(turn.tokens for turn in turns) / sum(turn.seconds for turn in turns)


def speedup(baseline: Sequence[Turn], contender: Sequence[Turn]) -> float:
    return tokens_per_second(contender) / tokens_per_second(baseline)


def speedup_interval(
    baseline: Sequence[Turn], contender: Sequence[Turn], batches: Sequence[int]
) -> tuple[float, float] | None:
    """A 95% bootstrap interval. The repeats of a batch are not independent, and stay together."""
    labels, rows = np.unique(batches, return_inverse=True)
    if len(labels) < _FEWEST_BATCHES_FOR_INTERVAL:
        return None
    totals = np.zeros((len(labels), 2, 2))  # [batch, engine, (tokens, seconds)]
    for row, *turns in zip(rows, baseline, contender, strict=True):
        totals[row] += [(turn.tokens, turn.seconds) for turn in turns]
    generator = np.random.default_rng(0)
    sums = np.array([generator.choice(totals, len(totals)).sum(0) for _ in range(_RESAMPLES)])
    speeds = sums[..., 0] / sums[..., 1]  # [resample, engine]
    low, high = np.percentile(speeds[:, 1] / speeds[:, 0], [2.5, 97.5])
    return float(low), float(high)


def count_equal(first: Sequence[Turn], second: Sequence[Turn]) -> int:
    return sum(
        one.token_ids == other.token_ids
        for turn, other_turn in zip(first, second, strict=True)
        for one, other in zip(turn.completions, other_turn.completions, strict=True)
    )


def _speedup_in_repeat(rounds: Sequence[Round], repeat: int) -> float:
    chosen = [each for each in rounds if each.repeat == repeat]
    return speedup([each.plain for each in chosen], [each.eagle3 for each in chosen])


def _accept_length(turns: Sequence[Turn]) -> float | None:
    """Tokens per verification, pooled over all answers so that short ones do not weigh more."""
    verified = [each for turn in turns for each in turn.completions if each.verify_steps]
    steps = sum(each.verify_steps for each in verified)
    return sum(len(each.token_ids) for each in verified) / steps if steps else None
