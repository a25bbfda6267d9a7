"""How far two heads differ on the same prompts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sgl_eagle3.bench.figures import accept_length, answers_of
from sgl_eagle3.bench.rounds import Turn
from sgl_eagle3.bench.speed import by_group, paired_interval, rate
from sgl_eagle3.intervals import Interval


@dataclass(frozen=True)
class Difference:
    head: float
    other: float
    difference: float
    interval: Interval | None


@dataclass(frozen=True)
class HeadDifference:
    answers: str
    concurrency: int
    tokens_per_second: Difference
    accept_length: Difference | None  # None unless both verified a draft


def head_difference(
    head: Sequence[Turn], other: Sequence[Turn], kind: str, concurrency: int
) -> HeadDifference:
    interval = paired_interval(by_group(head), by_group(other), np.subtract)
    speed = Difference(rate(head), rate(other), rate(head) - rate(other), interval)
    own, others = accept_length(answers_of(head)), accept_length(answers_of(other))
    if own is None or others is None:
        return HeadDifference(kind, concurrency, speed, None)
    interval = paired_interval(_by_prompt(head), _by_prompt(other), np.subtract)
    return HeadDifference(kind, concurrency, speed, Difference(own, others, own - others, interval))


def _by_prompt(turns: Sequence[Turn]) -> np.ndarray:
    """[prompt, (tokens, steps)]. Unlike time, these can be told apart within a group."""
    totals: defaultdict[tuple[int, int], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for turn in turns:
        for place, answer in enumerate(turn.answers):
            tokens = len(answer.token_ids) - 1 if answer.verify_steps else 0
            totals[turn.group, place] += (tokens, answer.verify_steps)
    return np.array(list(totals.values()))
