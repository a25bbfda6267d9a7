"""Judges a head that was just swapped in against the one before, on live requests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sgl_eagle3.monitoring.watch import LEAST_RATE

Tally = Sequence[int]  # of one request: the head's first choices, and how many were right

_ENOUGH_GUESSES = 1024
_FEWEST_GUESSES, _FEWEST_REQUESTS = 128, 3
_REQUESTS_TO_COMPARE = 16
_REQUESTS_TO_PASS = 64
_STANDARD_ERRORS = 3  # more than is usual, since a trial is looked at again and again
_TOLERATED_LOSS = 0.05  # of the earlier rate


@dataclass(frozen=True)
class Score:
    requests: int
    guesses: int
    hits: int
    variance: float  # of the rate

    @classmethod
    def of(cls, tallies: Sequence[Tally]) -> "Score":
        """A request's guesses hit and miss together, so the requests are what is sampled."""
        guesses, hits = sum(each[0] for each in tallies), sum(each[1] for each in tallies)
        if len(tallies) < 2:
            return cls(len(tallies), guesses, hits, math.inf)
        squares = sum((right - made * hits / guesses) ** 2 for made, right in tallies)
        return cls(len(tallies), guesses, hits, squares / guesses**2 / (1 - 1 / len(tallies)))

    @property
    def rate(self) -> float:
        return self.hits / max(1, self.guesses)

    @property
    def is_hopeless(self) -> bool:
        has_variety = self.guesses >= _FEWEST_GUESSES and self.requests >= _FEWEST_REQUESTS
        return self.rate < LEAST_RATE and (has_variety or self.guesses >= _ENOUGH_GUESSES)

    def __str__(self) -> str:
        return f"{self.hits} times in {self.guesses} ({self.rate:.1%})"


def is_clearly_worse(new: Score, old: Score) -> bool:
    if new.is_hopeless:
        return not old.is_hopeless
    if min(new.requests, old.requests) < _REQUESTS_TO_COMPARE:
        return False
    at_best = new.rate + _STANDARD_ERRORS * math.sqrt(new.variance + old.variance)
    return at_best < (1 - _TOLERATED_LOSS) * old.rate


def has_passed(new: Score) -> bool:
    """For a head that is not clearly worse."""
    return not needs_drafts(new.requests, new.guesses)


def needs_drafts(requests: int, guesses: int) -> bool:
    """Whether the governor must go on drafting. It would leave a weak head's trial undecided."""
    return requests < _REQUESTS_TO_PASS or guesses < _ENOUGH_GUESSES
