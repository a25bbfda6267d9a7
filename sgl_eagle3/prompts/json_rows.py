"""Rows of JSON Lines and of JSON documents."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgl_eagle3.errors import UserError
from sgl_eagle3.prompts.conversations import PROMPT_FIELDS, is_row
from sgl_eagle3.prompts.messages import field_name
from sgl_eagle3.prompts.rows import BadRow, Row, text_rows

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_SEPARATOR = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder()


def json_rows(text: str, path: Path) -> list[Row | BadRow]:
    """Suffixes are often wrong, so either one may hold a list of rows or a row per line."""
    try:
        rows = list(_values(text, 0))
    except (ValueError, RecursionError) as error:
        lines = [parse_line(row) for row in text_rows(text)]
        # Lines of a broken, indented document must not pass for rows.
        is_document = text.split(None, 1)[0] in ("[", "{")
        if not is_document and (path.suffix in JSON_LINES_SUFFIXES or isinstance(lines[0], Row)):
            return lines
        raise UserError(
            f"{path} is not valid JSON: {error}",
            "correct it there, or write one JSON object per line in a .jsonl file",
        ) from None
    if len(rows) == 1 and (start := _start_of_row_list(text, rows[0].value)):
        return list(_values(text, start))
    return list(rows)


def _values(text: str, position: int) -> Iterator[Row]:
    """The values from `position` on: to the end of the text, or of the list that it is in."""
    inside_list = position > 0
    line, counted = 1, 0
    while (position := _skip_separator(text, position)) < len(text):
        if inside_list and text[position] == "]":
            return
        line += text.count("\n", counted, position)
        counted = position
        value, position = _DECODER.raw_decode(text, position)
        yield Row(line, value)


def _skip_separator(text: str, position: int) -> int:
    match = _SEPARATOR.match(text, position)
    return match.end() if match else position


def _start_of_row_list(text: str, document: Any) -> int | None:
    """Where the rows begin in `[...]` or `{"data": [...]}`; None if the document is one row."""
    if isinstance(document, list):
        is_one_chat = any(isinstance(item, dict) and _is_message(item) for item in document[:1])
        return None if is_one_chat else text.index("[") + 1
    if isinstance(document, dict) and not any(field_name(key) in PROMPT_FIELDS for key in document):
        if is_row(document):
            return None
        lists = [key for key, value in document.items() if isinstance(value, list)]
        if len(lists) == 1:
            starts = re.finditer(rf'"{re.escape(lists[0])}"\s*:\s*\[', text)
            for start in (match.end() for match in starts):
                if _DECODER.raw_decode(text, start - 1)[0] == document[lists[0]]:
                    return start
    return None


def _is_message(item: dict[str, Any]) -> bool:
    return item.keys() >= {"role", "content"} or item.keys() >= {"from", "value"}


def parse_line(row: Row) -> Row | BadRow:
    try:
        return Row(row.line, json.loads(row.value))
    except json.JSONDecodeError as error:
        return BadRow(row.line, f"not valid JSON at column {error.colno} ({error.msg})")
    except (ValueError, RecursionError):
        return BadRow(row.line, "JSON nested too deeply, or with too long a number")
