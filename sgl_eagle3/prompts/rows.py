"""What every file format yields: rows, good or bad, with the line that each starts on."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    line: int
    value: Any


@dataclass(frozen=True)
class BadRow:
    line: int
    reason: str


def text_rows(text: str) -> Iterator[Row]:
    """Each line that is not blank."""
    # Not str.splitlines: it also breaks at form feeds and U+2028, which belong to the prompt.
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.strip():
            yield Row(number, line.removesuffix("\n"))
