"""Reads a file as text, or says why it is not text."""

import codecs
from pathlib import Path

from sgl_eagle3.errors import UserError

MAX_BYTES = 1 << 30
_PIECE_BYTES = 1 << 20

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_BINARY_FORMATS = {
    b"PAR1": "a Parquet file without the suffix .parquet",
    b"PK\x03\x04": "a spreadsheet or zip archive",
    b"\x1f\x8b": "compressed with gzip",
}


def read_text(path: Path) -> str:
    data = _read_bytes(path)
    for magic, kind in _BINARY_FORMATS.items():
        if data.startswith(magic):
            raise UserError(f"{path} is {kind}", "unpack or export it as JSON Lines or CSV")
    marked = (name for name, marks in _MARKED_ENCODINGS.items() if data.startswith(marks))
    encoding = next(marked, "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UserError(
            f"{path}, line {line}: byte {data[error.start]:#04x} is not valid {encoding.upper()}",
            "save the file as UTF-8",
        ) from None
    if "\0" in text:
        raise UserError(f"{path} is not text: it contains NUL bytes", "save the file as UTF-8")
    return text.lstrip("\ufeff")


def _read_bytes(path: Path) -> bytearray:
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
    return data
