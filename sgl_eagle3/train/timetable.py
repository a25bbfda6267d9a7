"""Shares --minutes out between answering, learning and what interrupts it."""

import contextlib
import math
import time
from collections.abc import Iterator

ANSWERING_SHARE = 0.45


class Timetable:
    def __init__(self, started: float, minutes: float | None) -> None:
        self._end = started + 60 * (minutes or math.inf)
        self._answering_start, self._answering_seconds = started, math.inf

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    def start_answering(self) -> None:
        """Once the target has loaded, which alone can take longer than the share."""
        self._answering_start = time.monotonic()
        self._answering_seconds = ANSWERING_SHARE * self.seconds_left

    def seconds_to_answer(self, part: float = 1) -> float:
        """Until this part of the time for answering is over."""
        return self._answering_start + part * self._answering_seconds - time.monotonic()

    def seconds_answering_since(self, moment: float) -> float:
        return time.monotonic() - max(moment, self._answering_start)


class Interruption:
    """Something that interrupts learning, at a cost that shows only once it has been done."""

    def __init__(self) -> None:
        self.longest = self._last = 0.0
        self._ended = time.monotonic()

    @property
    def seconds_since(self) -> float:
        return time.monotonic() - self._ended

    def stays_within(self, share: float) -> bool:
        """Whether it would take at most this share of the time, if it were done again now."""
        return self._last <= share * (self._last + self.seconds_since)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._ended = time.monotonic()
        self._last = self._ended - started
        self.longest = max(self.longest, self._last)
