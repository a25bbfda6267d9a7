"""Writes finished requests from a thread of its own, and drops them if it falls behind."""

import contextlib
import os
import queue
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgl_eagle3.traffic import segments
from sgl_eagle3.traffic.segments import Exchange, Folder, Memory, Reader

MOST_TOKENS = 32_768  # of one request
_MOST_WAITING = 1024
_SEGMENTS = 16  # so one that is deleted takes a sixteenth of the size, or of the age
_GATHERING_SECONDS = 0.25
_LONGEST_SLEEP_SECONDS = 60


@dataclass(frozen=True)
class Limits:
    folder: Path | None  # None keeps the recording in memory
    most_bytes: int
    most_seconds: float


class Recorder:
    """Several replicas may share a folder and its limits."""

    def __init__(
        self, limits: Limits, target: str, on_fault: Callable[[OSError | None], None]
    ) -> None:
        """`on_fault` hears when writing starts to fail, and with None when it works again."""
        self._limits, self._target, self._on_fault = limits, target, on_fault
        self._waiting: queue.Queue[Exchange] = queue.Queue(_MOST_WAITING)
        self._store = Folder(limits.folder) if limits.folder else Memory()
        self.reader = Reader(self._store, target)
        self._segment: str | None = None
        self._offered = self._written = 0
        self._is_failing = False
        try:  # the operator should hear now, and not with the first request
            self._write([])
            if limits.folder:
                tempfile.TemporaryFile(dir=limits.folder).close()
        except OSError as error:
            self._note(error)
        threading.Thread(target=self._run, name="sgl-eagle3-record", daemon=True).start()

    def add(self, exchange: Exchange) -> None:
        self._offered += 1
        if len(exchange.prompt) + len(exchange.answer) <= MOST_TOKENS:
            with contextlib.suppress(queue.Full):
                self._waiting.put_nowait(exchange)

    def to_json(self) -> dict[str, Any]:
        return {
            "folder": self._limits.folder and str(self._limits.folder),
            "target": self._target,
            "most_seconds": self._limits.most_seconds,
            "finished": self._offered,
            "written": self._written,
        }

    def _run(self) -> None:
        while True:
            exchanges = []
            with contextlib.suppress(queue.Empty):
                wait = min(_LONGEST_SLEEP_SECONDS, self._limits.most_seconds / _SEGMENTS)
                exchanges.append(self._waiting.get(timeout=wait))
                time.sleep(_GATHERING_SECONDS)
                exchanges += [self._waiting.get() for _ in range(self._waiting.qsize())]
            try:
                self._write(exchanges)
            except OSError as error:
                self._segment = None  # its last line may be cut
                self._note(error)

    def _write(self, exchanges: list[Exchange]) -> None:
        limits, header = self._limits, segments.header_line(self._target)
        self._store.prepare()
        room = self._prune(0)
        for line in map(segments.exchange_line, exchanges):
            needed = len(header) + len(line)
            if needed > limits.most_bytes:
                continue
            room = (room if room >= needed else self._prune(needed)) - needed
            if self._segment and self._has_room(self._segment):
                self._store.append(self._segment, line, is_new=False)
            else:
                self._segment = segments.segment_name(time.time(), os.getpid())
                self._store.append(self._segment, header + line, is_new=True)
            self._written += 1
            self._note(None)

    def _has_room(self, name: str) -> bool:
        is_young = time.time() - segments.created(name) < self._limits.most_seconds / _SEGMENTS
        return is_young and 0 < self._store.stat(name).size < self._limits.most_bytes / _SEGMENTS

    def _prune(self, needed: int) -> int:
        """Deletes what is too old, and then the oldest until there is room. Returns the room."""
        found = list(map(self._store.stat, self._store.names()))
        room = self._limits.most_bytes - sum(segment.size for segment in found)
        for name, size, _ in found:
            if room < needed or segments.created(name) < time.time() - self._limits.most_seconds:
                self._store.delete(name)
                room += size
        return room

    def _note(self, fault: OSError | None) -> None:
        if self._is_failing != bool(fault):
            self._is_failing = bool(fault)
            self._on_fault(fault)
