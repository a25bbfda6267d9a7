"""A run's time: how --minutes are shared out, and a sign of life every few seconds."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

ANSWERING_SHARE = 0.45

Say = Callable[[str], None]

_SILENT_SECONDS = 5.0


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


class Heartbeat:
    """A run's output. Whenever it has been silent for a few seconds, it says what it is doing."""

    def __init__(self, say: Say, started: float) -> None:
        self.doing = ""
        self._say, self._started = say, started
        self._said_at, self._lock = time.monotonic(), threading.Lock()

    def say(self, line: str) -> None:
        with self._lock:
            self._said_at = time.monotonic()
            self._say(line)

    @contextlib.contextmanager
    def beating(self, doing: str) -> Iterator[None]:
        """On a thread, since loading a target or one update can take minutes."""
        self.doing, ended = doing, threading.Event()
        thread = threading.Thread(target=self._beat, args=(ended,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _beat(self, ended: threading.Event) -> None:
        with contextlib.suppress(BrokenPipeError):  # the run's next line meets it too
            while not ended.wait(self._said_at + _SILENT_SECONDS - time.monotonic()):
                if (now := time.monotonic()) >= self._said_at + _SILENT_SECONDS:
                    self.say(f"  {timedelta(seconds=round(now - self._started))}  {self.doing}")
