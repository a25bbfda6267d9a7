"""A segment is JSON lines, in a file or in memory: a header, and then one finished request a line.

Its name holds the time of its creation, so the oldest can be deleted without being read.
"""

import contextlib
import heapq
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sgl_eagle3.errors import UserError, sanitized

FORMAT = {"format": "sgl-eagle3-traffic", "version": "1"}
PAGE_BYTES, _HEADER_BYTES = 512 << 10, 1024
_NAME = re.compile(r"traffic-(\d+)-\d+\.jsonl")


class Exchange(NamedTuple):
    time: float  # of its end, in seconds since 1970
    prompt: Sequence[int]
    answer: Sequence[int]


class Segment(NamedTuple):
    name: str
    size: int
    modified: float


def segment_name(created: float, writer: int) -> str:
    return f"traffic-{int(created * 1e6)}-{writer}.jsonl"


def segments_in(folder: Path) -> list[tuple[float, Path]]:
    """With their times of creation, the oldest first. Other files are none of our business."""
    ours = (path for path in folder.iterdir() if _NAME.fullmatch(path.name))
    return sorted((created(path.name), path) for path in ours)


def created(name: str) -> float:
    return int(name.split("-")[1]) / 1e6


def target_label(layers: int, width: int, vocab: int) -> str:
    return f"{layers}x{width}, {vocab} tokens"


def header_line(target: str) -> bytes:
    return _line(FORMAT | {"target": target})


def exchange_line(exchange: Exchange) -> bytes:
    prompt, answer = list(exchange.prompt), list(exchange.answer)
    return _line({"time": round(exchange.time, 3), "prompt": prompt, "answer": answer})


def _line(values: dict[str, Any]) -> bytes:
    return json.dumps(values, separators=(",", ":")).encode() + b"\n"


class Folder:
    """Several replicas may share it, so a segment can go at any moment."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def prepare(self) -> None:
        self._path.mkdir(0o700, parents=True, exist_ok=True)

    def names(self) -> list[str]:
        """The oldest first."""
        return [path.name for _, path in segments_in(self._path)]

    def stat(self, name: str) -> Segment:
        with contextlib.suppress(FileNotFoundError):
            found = (self._path / name).stat()
            return Segment(name, found.st_size, found.st_mtime)
        return Segment(name, 0, 0)

    def read(self, name: str, start: int, end: int) -> bytes:
        with contextlib.suppress(FileNotFoundError), (self._path / name).open("rb") as file:
            file.seek(start)
            return file.read(end - start)
        return b""

    def append(self, name: str, data: bytes, is_new: bool) -> None:
        mode = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | (os.O_CREAT | os.O_EXCL) * is_new
        descriptor = os.open(self._path / name, mode, 0o600)
        try:
            with open(descriptor, "ab") as file:
                file.write(data)
        except OSError:
            if is_new:  # a full disk would otherwise collect empty files
                self.delete(name)
            raise

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)


class Memory:
    """As a Folder, for one replica alone. One thread writes, and another may read."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[bytearray, float]] = {}

    def prepare(self) -> None:
        pass

    def names(self) -> list[str]:
        return list(self._kept)

    def stat(self, name: str) -> Segment:
        data, modified = self._kept.get(name, (b"", 0))
        return Segment(name, len(data), modified)

    def read(self, name: str, start: int, end: int) -> bytes:
        data, _ = self._kept.get(name, (b"", 0))
        return bytes(data[start:end])

    def append(self, name: str, data: bytes, is_new: bool) -> None:
        kept = bytearray() if is_new else self._kept[name][0]
        kept += data
        self._kept[name] = kept, time.time()

    def delete(self, name: str) -> None:
        del self._kept[name]


class Reader(NamedTuple):
    """Gives out one target's traffic, and nothing else of a folder."""

    store: Folder | Memory
    target: str

    def segments(self) -> list[Segment]:
        return [self.store.stat(name) for name in reversed(self.store.names()) if self._has(name)]

    def page(self, name: str, end: int) -> bytes:
        return self.store.read(name, max(0, end - PAGE_BYTES), end) if self._has(name) else b""

    def _has(self, name: str) -> bool:
        if not _NAME.fullmatch(name):
            return False
        header = _parsed(self.store.read(name, 0, _HEADER_BYTES).partition(b"\n")[0])
        if header.get("version", FORMAT["version"]) != FORMAT["version"]:
            cause = f"{name} has version {sanitized(header['version'])} of its format"
            raise UserError(cause, "upgrade sgl-eagle3")
        return header.get("target") == self.target


def newest_first(
    found: Iterable[Segment], read_page: Callable[[str, int], bytes]
) -> Iterator[Exchange]:
    """Of all who write. Leaves out a line that a crash or a full disk has cut."""

    def backwards(segment: Segment) -> Iterator[tuple[float, Exchange | None]]:
        yield segment.modified, None  # so nothing is read until the merge has come back this far
        end, rest = segment.size, b""
        while end and (page := read_page(segment.name, end)):  # unless it was pruned meanwhile
            end = max(0, end - PAGE_BYTES)
            rest, *lines = (page + rest).split(b"\n")  # in the end, the header is left
            for row in filter(_is_an_exchange, map(_parsed, reversed(lines))):
                yield row["time"], Exchange(**row)

    merged = heapq.merge(*map(backwards, found), key=lambda each: each[0], reverse=True)
    return (exchange for _, exchange in merged if exchange)


def _parsed(line: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(values := json.loads(line), dict):
            return values
    return {}


def _is_an_exchange(row: dict[str, Any]) -> bool:
    if row.keys() != set(Exchange._fields) or not isinstance(row["time"], int | float):
        return False
    texts = row["prompt"], row["answer"]
    return all(isinstance(text, list) and set(map(type, text)) == {int} for text in texts)
