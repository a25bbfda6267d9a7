"""A run's output. Whenever it has been silent for a few seconds, it says what it is doing."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

Say = Callable[[str], None]

_SILENT_SECONDS = 5.0


class Heartbeat:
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
