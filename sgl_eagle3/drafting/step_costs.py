"""What one choice costs beside another, learned from steps that follow each other.

A step's time moves with the contexts' lengths, the clock rate and the machine's other work. The
ratio of two neighbours does not. Its logarithm is fitted as a curve in the verified tokens, plus
a curve in the requests for each draft size. So one size shows the price of tokens in all others.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgl_eagle3.drafting.sizes import Choice, Ladder

Array = NDArray[np.float64]

_MEMORY_STEPS = 2048
_NOISE = 0.1  # of the ratio of two steps' times
_STALL = 1.5
_LIKE_BATCH = 0.04  # by which two steps' requests may differ
_MOST_SAVED = 0.5  # by a smaller size, in a step with more tokens
# Where a curve may bend: at 1, 2, 3, 4, 6, 8, 12, ... tokens, and at 1, 4, 16, ... requests.
_TOKEN_KNOTS = np.log(np.unique([(2**octave, 3 * 2**octave // 2) for octave in range(12)]))
_REQUEST_KNOTS = np.log(4.0 ** np.arange(5))
# How large each term is likely to be, before any step is timed.
_TOKEN_BEND, _REQUEST_BEND, _SIZE, _SIZE_WITHOUT_GRAPH = 0.35, 0.06, 0.2, 0.3


class _Timed(NamedTuple):
    requests: int
    terms: Array
    seconds: float
    stands_in: bool = False  # for its successor


class StepCosts:
    def __init__(self, ladder: Ladder) -> None:
        self._ladder = ladder
        of_size = [_SIZE, _SIZE_WITHOUT_GRAPH, *[_REQUEST_BEND] * len(_REQUEST_KNOTS)]
        spreads = np.array([_TOKEN_BEND] * len(_TOKEN_KNOTS) + of_size * (len(ladder.sizes) - 1))
        self._prior = np.diag(spreads**-2)
        # The normal equations of all comparisons so far, and their solution.
        self._information, self._evidence = np.zeros_like(self._prior), np.zeros_like(spreads)
        self._covariance, self._weights = np.diag(spreads**2), np.zeros_like(spreads)
        self._last: _Timed | None = None
        self._comparisons: list[list[_Timed]] = []  # pairs, since the last fit
        self._steps = 0

    def terms(self, choices: Sequence[Choice], requests: int) -> Array:
        """[choices, terms]"""
        ladder, padded = self._ladder, self._ladder.padded(requests)
        # A whole draft is padded with its batch.
        rows = [padded * size.nodes if n == requests * size.nodes else n for size, n in choices]
        of_tokens = np.maximum(0, np.log(rows)[:, None] - _TOKEN_KNOTS)
        bends = np.maximum(0, math.log(padded) - _REQUEST_KNOTS)
        of_requests = np.array([1, not ladder.has_graph(requests), *bends])
        sizes = np.eye(len(ladder.sizes))[[ladder.sizes.index(size) for size, _ in choices], 1:]
        return np.hstack([of_tokens, np.kron(sizes, of_requests)])

    def observe(self, requests: int, terms: Array, seconds: float) -> bool:
        """Whether it repeats the last choice."""
        self._steps += 1
        requests = self._ladder.padded(requests)
        last, self._last = self._last, _Timed(requests, terms, seconds)
        if last is None or abs(last.requests - requests) > _LIKE_BATCH * requests:
            return False
        if not np.array_equal(last.terms, terms):
            self._comparisons.append([last, self._last])
            return False
        # Of two like steps, one that is much the slower has met a stall.
        if seconds > _STALL * last.seconds and not last.stands_in:
            self._last = last._replace(stands_in=True)
        elif last.seconds > _STALL * seconds and self._comparisons:
            latest = self._comparisons[-1]
            latest[1] = self._last if latest[1] is last else latest[1]
        return True

    def fit(self) -> None:
        if not self._comparisons:
            return
        steps = np.array([later.terms - earlier.terms for earlier, later in self._comparisons])
        ratios = np.log([later.seconds / earlier.seconds for earlier, later in self._comparisons])
        # A step has met a stall if no doubt explains its time, or if more tokens took far less.
        is_possible = ratios * np.sign(steps[:, 0]) > -_MOST_SAVED
        doubt = (steps @ self._covariance * steps).sum(1) + _NOISE**2
        surprise = (ratios - steps @ self._weights) ** 2 / doubt
        weighed = steps.T * is_possible / (_NOISE * (1 + surprise / 6)) ** 2
        kept = math.exp(-self._steps / _MEMORY_STEPS)
        self._information = kept * self._information + weighed @ steps
        self._evidence = kept * self._evidence + weighed @ ratios
        self._covariance = np.linalg.inv(self._prior + self._information)
        self._weights = self._covariance @ self._evidence
        self._comparisons, self._steps = [], 0

    def beside(self, terms: Array, other: Array) -> tuple[Array, Array]:
        """The logarithm of each choice's time over the other's, and its standard error."""
        steps = terms - other
        return steps @ self._weights, np.sqrt(abs((steps @ self._covariance * steps).sum(1)))
