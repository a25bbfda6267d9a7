"""Rows of a table, as spreadsheets save it: any usual delimiter, perhaps under a title."""

import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sgl_eagle3.errors import UserError
from sgl_eagle3.prompts.conversations import LESSER_FIELDS, PROMPT_FIELDS
from sgl_eagle3.prompts.fences import FENCE
from sgl_eagle3.prompts.messages import field_name
from sgl_eagle3.prompts.rows import BadRow, Row, text_rows

_HEADER_WITHIN_LINES = 20


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # typed as "a, b": the space belongs to the delimiter


def csv_rows(text: str, path: Path) -> Iterator[Row | BadRow]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = _find_header(text, path, PROMPT_FIELDS) or _find_header(text, path, LESSER_FIELDS)
    if header is None:
        raise UserError(
            f"{path} has no prompt column in its first {_HEADER_WITHIN_LINES} lines",
            f"add a header row that names one of: {', '.join(PROMPT_FIELDS + LESSER_FIELDS)}",
        )
    body = itertools.islice(io.StringIO(text, newline=""), header.line, None)
    reader = csv.reader(
        body, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    line = header.line + 1
    try:
        for cells in reader:
            if len(cells) == 1 and FENCE.fullmatch(cells[0]):
                after = (row.line for row in text_rows(text) if row.line > line)
                yield from (BadRow(each, "after the table's closing fence") for each in after)
                return
            if any(cell.strip() for cell in cells):
                yield _row(line, header, cells)
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        # Past a stray quote, nothing tells where a row ends.
        raise UserError(
            f"{path}, line {line}: a quoted cell is malformed ({error})",
            'close the quote, and write a quote inside a quoted cell as ""',
        ) from None


def _find_header(text: str, path: Path, columns: tuple[str, ...]) -> _Header | None:
    delimiters = "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|"
    lines = itertools.islice(io.StringIO(text, newline=""), _HEADER_WITHIN_LINES)
    for number, line in enumerate(lines, start=1):
        readings = [
            _Header(number, delimiter, list(map(field_name, cells)), f"{delimiter} " in line)
            for delimiter in delimiters
            for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        ]
        if headers := [each for each in readings if set(each.names) & set(columns)]:
            header = max(headers, key=lambda each: len(each.names))
            for name in columns:
                if header.names.count(name) > 1:
                    raise UserError(
                        f"{path}, line {number}: more than one column is named '{name}'",
                        "rename all but the one that holds the prompts",
                    )
            return header
    return None


def _row(line: int, header: _Header, cells: list[str]) -> Row | BadRow:
    if any(cell.strip() for cell in cells[len(header.names) :]):
        return BadRow(
            line,
            f"{len(cells)} cells under a header of {len(header.names)}; "
            f"put quotes around text that contains {header.delimiter!r}",
        )
    if [field_name(cell) for cell in cells] == header.names:
        return BadRow(line, "repeats the header")
    return Row(line, dict(zip(header.names, cells, strict=False)))
