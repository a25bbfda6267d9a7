"""A segment is a file of JSON lines: a header, and then one finished request a line.

Its name holds the time of its creation, so the oldest can be deleted without being read.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sgl_eagle3.errors import UserError, sanitized

FORMAT = {"format": "sgl-eagle3-traffic", "version": "1"}
_NAME = re.compile(r"traffic-(\d+)-\d+\.jsonl")


class Exchange(NamedTuple):
    time: float  # of its end, in seconds since 1970
    prompt: Sequence[int]
    answer: Sequence[int]


def segment_name(created: float, writer: int) -> str:
    return f"traffic-{int(created * 1e6)}-{writer}.jsonl"


def segments_in(folder: Path) -> list[tuple[float, Path]]:
    """With their times of creation, the oldest first. Other files are none of our business."""
    named = ((_NAME.fullmatch(path.name), path) for path in folder.iterdir())
    return sorted((int(match[1]) / 1e6, path) for match, path in named if match)


def header_line(target: str) -> bytes:
    return _line(FORMAT | {"target": target})


def exchange_line(exchange: Exchange) -> bytes:
    prompt, answer = list(exchange.prompt), list(exchange.answer)
    return _line({"time": round(exchange.time, 3), "prompt": prompt, "answer": answer})


def _line(values: dict[str, Any]) -> bytes:
    return json.dumps(values, separators=(",", ":")).encode() + b"\n"


def read_newest_first(folder: Path, target: str) -> Iterator[Exchange]:
    """Leaves out another target's traffic, and a line that a crash or a full disk has cut."""
    for _, path in reversed(segments_in(folder)):
        with contextlib.suppress(FileNotFoundError):  # the server has just pruned it
            header, *rows = list(map(_parsed, path.read_bytes().splitlines())) or [{}]
            if header.get("version", FORMAT["version"]) != FORMAT["version"]:
                raise UserError(
                    f"{sanitized(path)} has version {sanitized(header['version'])} of its format",
                    "upgrade sgl-eagle3",
                )
            if header.get("target") == target:
                yield from (Exchange(**row) for row in reversed(rows) if _is_an_exchange(row))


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
