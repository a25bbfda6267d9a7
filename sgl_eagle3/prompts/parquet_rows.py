"""Rows of a Parquet file. Only the columns that can hold a chat are read."""

from collections.abc import Iterator
from pathlib import Path

from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.prompts.conversations import KNOWN_FIELDS, field_name
from sgl_eagle3.prompts.decoding import MAX_BYTES
from sgl_eagle3.prompts.rows import Row

_BATCH_ROWS = 256


def parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            names = [name for name in file.schema_arrow.names if field_name(name) in KNOWN_FIELDS]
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
                    yield Row(line, value)
    except (OSError, UnicodeDecodeError, pyarrow.ArrowException) as error:
        raise UserError(
            f"cannot read {path} as Parquet: {shown(error)}",
            "give a whole Parquet file, or export it as JSON Lines",
        ) from error
