"""From a file to its rows, each with the line that it starts on: text, JSON, CSV or Parquet."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.prompts.conversations import KNOWN_FIELDS, LESSER_FIELDS, PROMPT_FIELDS, is_row
from sgl_eagle3.prompts.messages import field_name
from sgl_eagle3.prompts.templated import is_templated, starts_templated
from sgl_eagle3.prompts.unread import is_log, may_hold_content

MAX_BYTES = 1 << 30
_PIECE_BYTES = 1 << 20

# A Markdown code fence comes along when a file is copied from a chat or a README.
_FENCE = re.compile(r"\s*(?:`{3,}|~{3,})[ \t]*(\w*)[ \t]*(?=[\r\n]|\Z)")
_TABLE_FENCE = re.compile(r"[\r\n][ \t]*(?:`{3,}|~{3,})[ \t]*([ct]sv)[ \t]*[\r\n]", re.IGNORECASE)
_LONGEST_INTRODUCTION = 1000  # characters

_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", *_JSON_LINES_SUFFIXES)
# Narrow enough that a text prompt such as "[Draft] Dear..." or "{name} is..." does not match.
_LOOKS_LIKE_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')
_NEXT_VALUE = re.compile(r"[^\s,]")
_DECODER = json.JSONDecoder()

_HEADER_WITHIN_LINES = 20

_PARQUET_BATCH_ROWS = 256


@dataclass(frozen=True)
class Row:
    line: int
    value: Any


@dataclass(frozen=True)
class BadRow:
    line: int
    reason: str


def read_rows(path: Path) -> Iterable[Row | BadRow]:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet_rows(path)
    text, language = _unfenced(read_text(path))
    if suffix not in _TABLE_SUFFIXES + _JSON_SUFFIXES:
        suffix = f".{language}"
    if suffix in _TABLE_SUFFIXES:
        return _csv_rows(text, path)
    if suffix in _JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(text):
        return _json_rows(text, path)
    lines = list(_text_rows(text))
    if sum(bool(_LOOKS_LIKE_JSON.match(row.value)) for row in lines) >= len(lines) / 2:
        return map(_parse_line, lines)  # under a title or a comment
    if is_log(path, [row.value for row in lines]):
        raise UserError(
            f"{path} is a log, and its lines are not prompts",
            'write each request in it as a line of a .jsonl file: {"messages": [...]}',
        )
    if lines and starts_templated(text) and not all(is_templated(row.value) for row in lines):
        raise UserError(
            f"{path} holds templated text, and nothing tells where one chat ends",
            'write each chat as a line of a .jsonl file: {"text": "..."}',
        )
    return [
        BadRow(row.line, "a Markdown fence") if _FENCE.fullmatch(row.value) else row
        for row in lines
    ]


def _text_rows(text: str) -> Iterator[Row]:
    """Each line that is not blank."""
    # Not str.splitlines: it also breaks at form feeds and U+2028, which belong to the prompt.
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if line.strip():
            yield Row(number, line.removesuffix("\n"))


def read_text(path: Path) -> str:
    data = _read_bytes(path)
    encoding = json.detect_encoding(data)
    remedy = "save it as UTF-8 text; unpack an archive, and export a spreadsheet as CSV"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        data = error.object  # without a byte-order mark
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        cause = f"byte {data[error.start]:#04x} is not valid {error.encoding.upper()}"
        raise UserError(f"{path}, line {line}: {cause}", remedy) from None
    if "\0" in text:
        raise UserError(f"{path} is not text: it contains NUL bytes", remedy)
    return text.lstrip("\ufeff")


def _read_bytes(path: Path) -> bytes:
    data = bytearray()
    try:
        with path.open("rb") as file:
            # In pieces: a pipe has no size to ask for, and `read` reserves all that it is allowed.
            while len(data) <= MAX_BYTES and (piece := file.read(_PIECE_BYTES)):
                data += piece
    except OSError as error:
        raise UserError(
            f"cannot read prompts from {path}: {error.strerror}",
            "give the path of a JSON Lines, JSON, CSV or text file",
        ) from None
    if len(data) > MAX_BYTES:
        raise UserError(
            f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for one prompt file",
            "split it, or keep only its prompts",
        )
    return bytes(data)


def _unfenced(text: str) -> tuple[str, str]:
    """The text within a fence around all of it, on the same lines; and the format that it names."""
    opening = _FENCE.match(text)
    if not opening:
        # A table's reader passes over the lines before its header by itself.
        later = _TABLE_FENCE.search(text, 0, _LONGEST_INTRODUCTION)
        return text, later[1].lower() if later else ""
    inside = text[opening.end() :].rstrip()
    last_line = max(inside.rfind("\n"), inside.rfind("\r")) + 1
    if _FENCE.fullmatch(inside, last_line):
        inside = inside[:last_line]
    return re.sub(r"[^\r\n]", "", opening[0]) + inside, opening[1].lower()


def _json_rows(text: str, path: Path) -> list[Row | BadRow]:
    """Suffixes are often wrong, so either one may hold a list of rows or a row per line."""
    try:
        rows = list(_json_values(text, 0))
    except (ValueError, RecursionError) as error:
        lines = [_parse_line(row) for row in _text_rows(text)]
        # Lines of a broken, indented document must not pass for rows.
        is_document = text.split(None, 1)[0] in ("[", "{")
        if not is_document and (path.suffix in _JSON_LINES_SUFFIXES or isinstance(lines[0], Row)):
            return lines
        raise UserError(
            f"{path} is not valid JSON: {error}",
            "correct it there, or write one JSON object per line in a .jsonl file",
        ) from None
    if len(rows) == 1 and (start := _start_of_row_list(text, rows[0].value)):
        return list(_json_values(text, start))
    return list(rows)


def _json_values(text: str, position: int) -> Iterator[Row]:
    """The values from `position` on: to the end of the text, or of the list that it is in."""
    inside_list = position > 0
    line, counted = 1, 0
    while (found := _NEXT_VALUE.search(text, position)) and not (inside_list and found[0] == "]"):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        value, position = _DECODER.raw_decode(text, found.start())
        yield Row(line, value)


def _start_of_row_list(text: str, document: Any) -> int | None:
    """Where the rows begin in `[...]` or `{"data": [...]}`; None if the document is one row."""
    if isinstance(document, list):
        keys = document[0].keys() if document and isinstance(document[0], dict) else set()
        is_one_chat = keys >= {"role", "content"} or keys >= {"from", "value"}
        return None if is_one_chat else text.index("[") + 1
    if not isinstance(document, dict) or any(field_name(key) in PROMPT_FIELDS for key in document):
        return None
    lists = [key for key, value in document.items() if isinstance(value, list)]
    if len(lists) == 1 and not is_row(document):
        for match in re.finditer(rf'"{re.escape(lists[0])}"\s*:\s*\[', text):
            if _DECODER.raw_decode(text, match.end() - 1)[0] == document[lists[0]]:
                return match.end()
    return None


def _parse_line(row: Row) -> Row | BadRow:
    try:
        return Row(row.line, json.loads(row.value))
    except json.JSONDecodeError as error:
        return BadRow(row.line, f"not valid JSON at column {error.colno} ({error.msg})")
    except (ValueError, RecursionError):
        return BadRow(row.line, "JSON nested too deeply, or with too long a number")


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    spaced: bool  # typed as "a, b": the space belongs to the delimiter


def _csv_rows(text: str, path: Path) -> Iterator[Row | BadRow]:
    """As spreadsheets save a table: with any usual delimiter, perhaps under a title."""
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
            if len(cells) == 1 and _FENCE.fullmatch(cells[0]):
                after = (row.line for row in _text_rows(text) if row.line > line)
                yield from (BadRow(each, "after the table's closing fence") for each in after)
                return
            if any(cell.strip() for cell in cells):
                yield _csv_row(line, header, cells)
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


def _csv_row(line: int, header: _Header, cells: list[str]) -> Row | BadRow:
    if any(cell.strip() for cell in cells[len(header.names) :]):
        return BadRow(
            line,
            f"{len(cells)} cells under a header of {len(header.names)}; "
            f"put quotes around text that contains {header.delimiter!r}",
        )
    if [field_name(cell) for cell in cells] == header.names:
        return BadRow(line, "repeats the header")
    return Row(line, dict(zip(header.names, cells, strict=False)))


def _parquet_rows(path: Path) -> Iterator[Row]:
    """Only the columns that can hold a chat are read."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            names, unloaded = _parquet_columns(file.schema_arrow)
            size, line = 0, 0
            for batch in file.iter_batches(_PARQUET_BATCH_ROWS, columns=names):
                size += batch.nbytes
                if size > MAX_BYTES:
                    raise UserError(
                        f"{path} unpacks to over {MAX_BYTES >> 20} MiB, the limit for one file",
                        "split it, or keep only its prompts",
                    )
                for value in batch.to_pylist():
                    line += 1
                    yield Row(line, unloaded | _without_nulls(value))
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise UserError(
            f"cannot read {path} as Parquet: {sanitized(error)}",
            "give a whole Parquet file, or export it as JSON Lines",
        ) from error


def _parquet_columns(schema: Any) -> tuple[list[str], dict[str, str]]:
    """Those to read; and stand-ins for embedded media, which is reported but never loaded."""
    names, unloaded = [], {}
    for column in schema:
        name, kind = field_name(column.name), str(column.type)
        is_chat = "struct<" in kind and ("role: " in kind or "from: " in kind)
        if name in KNOWN_FIELDS or is_chat or (may_hold_content(name) and "binary" not in kind):
            names.append(column.name)
        elif may_hold_content(name):
            unloaded[column.name] = kind
    return names, unloaded


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, which a template would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
