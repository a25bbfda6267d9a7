"""Rows of a Parquet file. Only the columns that can hold a chat are read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.prompts.conversations import KNOWN_FIELDS
from sgl_eagle3.prompts.decoding import MAX_BYTES
from sgl_eagle3.prompts.messages import field_name
from sgl_eagle3.prompts.rows import Row
from sgl_eagle3.prompts.unread import may_hold_content

_BATCH_ROWS = 256


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            names, unloaded = _columns(file.schema_arrow)
            size, line = 0, 0
            for batch in file.iter_batches(_BATCH_ROWS, columns=names):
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
            f"cannot read {path} as Parquet: {shown(error)}",
            "give a whole Parquet file, or export it as JSON Lines",
        ) from error


def _columns(schema: Any) -> tuple[list[str], dict[str, str]]:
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
