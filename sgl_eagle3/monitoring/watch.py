"""Watches how often the head's first choice is right.

Unlike the accept length, that rate does not move with lookup, the draft's size or the governor.
"""

from collections import OrderedDict, deque

from sgl_eagle3.check import Finding

LEAST_RATE = 0.03  # a head with taps one layer off still reaches a tenth
_RECOVERED_RATE = 2 * LEAST_RATE
_WINDOW = 128
_FEWEST_GUESSES = 64
_SUSPICIOUS_MISSES = 16  # in a row
_MOST_REQUESTS = 1024


class HeadWatch:
    def __init__(self) -> None:
        self.is_failing = False
        self._window: deque[bool] = deque(maxlen=_WINDOW)
        self._hits = self._misses_in_a_row = 0

    def observe(self, is_right: bool) -> None:
        leaving = len(self._window) == _WINDOW and self._window[0]
        self._window.append(is_right)
        self._hits += is_right - leaving
        self._misses_in_a_row = 0 if is_right else self._misses_in_a_row + 1
        if (rate := self.rate) is not None:
            self.is_failing = rate < (_RECOVERED_RATE if self.is_failing else LEAST_RATE)

    @property
    def rate(self) -> float | None:
        return self._hits / len(self._window) if len(self._window) >= _FEWEST_GUESSES else None

    @property
    def has_a_suspicion(self) -> bool:
        """A governor would stop drafting before the watch could tell why."""
        return self._misses_in_a_row >= _SUSPICIOUS_MISSES and not self.is_failing

    def finding(self) -> Finding:
        return Finding(
            "nothing-accepted",
            "warning",
            "the head accepts next to nothing\n"
            f"its first choice was right {self._hits} times in {len(self._window)}",
            "run `sgl-eagle3 probe TARGET HEAD`, which finds settings that the config got wrong",
        )


class HeadRecord:
    """How one head has done since it began to serve."""

    def __init__(self) -> None:
        self.watch = HeadWatch()
        self.steps = self.guesses = 0
        self.tallies: OrderedDict[str, list[int]] = OrderedDict()  # of the latest requests

    def observe(self, request: str, rounds: int, is_right: bool) -> None:
        """The request has had `rounds` so far."""
        self.watch.observe(is_right)
        if rounds > self.steps:  # the head before this one wrote its keys and values
            return
        self.guesses += 1
        tally = self.tallies.setdefault(request, [0, 0])
        tally[0] += 1
        tally[1] += is_right
        if len(self.tallies) > _MOST_REQUESTS:
            self.tallies.popitem(last=False)
