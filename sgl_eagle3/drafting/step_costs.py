"""Predicts a decode step's seconds from the steps that were timed.

A step costs what the target takes for its tokens, plus what its draft size takes for its requests.
So a step in one size also tells the price of tokens in every other, at any batch size.
"""

import statistics
from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgl_eagle3.drafting.sizes import Choice, Ladder

Array = NDArray[np.float64]

_KINDS_OF_STEP, _SAMPLES = 96, 5  # that are remembered
_HALF_WEIGHT_AGE = 256  # steps
_FITS = 3
_NOISE = 0.05  # of a step's time
# The numbers of tokens at which their price may change: 1, 2, 3, 4, 6, 8, 12, and so on.
_KNOTS = np.unique([(2**octave, 3 * 2**octave // 2) for octave in range(12)])
# How large each term is likely to be, in fastest steps.
_BEND = 0.6  # at twice a knot's tokens
_FIXED, _EACH_REQUEST, _WITHOUT_GRAPH = 0.3, 0.05, 1.0


class _Timing(NamedTuple):
    terms: Array
    seconds: deque[float]
    step: int  # the latest


class StepCosts:
    def __init__(self, ladder: Ladder) -> None:
        self._ladder, self._steps = ladder, 0
        self._timings: OrderedDict[tuple[Choice, int], _Timing] = OrderedDict()
        own = (_FIXED, _EACH_REQUEST, _WITHOUT_GRAPH)
        self._spreads = np.array([*[_BEND] * len(_KNOTS), 1, *own[1:], *own * len(ladder.sizes)])
        self._prices = np.zeros_like(self._spreads)  # of the terms, in seconds
        self._covariance = np.diag(self._prices)

    def terms(self, choices: Sequence[Choice], requests: int) -> Array:
        """[choices, terms]"""
        ladder, padded = self._ladder, self._ladder.padded(requests)
        rows = np.array([self._rows(choice, requests) for choice in choices])
        of_requests = np.array([1, padded, not ladder.has_graph(requests)])
        of_size = np.eye(len(ladder.sizes))[[ladder.sizes.index(size) for size, _ in choices]]
        shared_and_own = np.hstack([np.ones((len(choices), 1)), of_size])
        bends = np.maximum(0, rows[:, None] / _KNOTS - 1)
        return np.hstack([bends, np.kron(shared_and_own, of_requests)])

    def observe(self, choice: Choice, requests: int, seconds: float) -> bool:
        """Whether such a step had no settled time before."""
        self._steps += 1
        kind = Choice(choice.size, self._rows(choice, requests)), self._ladder.padded(requests)
        if known := self._timings.pop(kind, None):
            terms, samples, _ = known
        else:
            terms, samples = self.terms([choice], requests)[0], deque(maxlen=_SAMPLES)
        samples.append(seconds)
        self._timings[kind] = _Timing(terms, samples, self._steps)
        if len(self._timings) > _KINDS_OF_STEP:
            self._timings.popitem(last=False)
        return len(samples) <= 2

    def fit(self) -> None:
        """Least squares on relative errors, and again without the steps that met a stall."""
        if not self._timings:
            return
        terms, samples, steps = zip(*self._timings.values(), strict=True)
        seconds = np.array([statistics.median_low(each) for each in samples])
        fading = 1 + (self._steps - np.array(steps)) / _HALF_WEIGHT_AGE
        weights = np.array([len(each) for each in samples]) / (fading * _NOISE) ** 2
        spreads = self._spreads * seconds.min()
        shares = np.array(terms) * spreads / seconds[:, None]
        unexplained = np.zeros_like(seconds)
        for _ in range(_FITS):
            weighed = shares.T * weights / (1 + (unexplained / _NOISE) ** 2)
            covariance = np.linalg.inv(weighed @ shares + np.eye(len(spreads)))
            prices = covariance @ weighed.sum(1)
            unexplained = np.maximum(0, 1 - shares @ prices)  # noise only ever adds time
        self._prices, self._covariance = spreads * prices, covariance * np.outer(spreads, spreads)

    def hoped_seconds(self, terms: Array) -> Array:
        """Less than expected by what is still in doubt, so that whatever could win is tried."""
        expected = np.maximum(terms @ self._prices, 1e-6)
        doubt = np.sqrt((terms @ self._covariance * terms).sum(1))
        hoped: Array = expected / (1 + np.maximum(0, doubt / expected - _NOISE))
        return hoped

    def _rows(self, choice: Choice, requests: int) -> int:
        """A whole draft is padded with its batch."""
        is_whole = choice.tokens == requests * choice.size.nodes
        return self._ladder.padded(requests) * choice.size.nodes if is_whole else choice.tokens
