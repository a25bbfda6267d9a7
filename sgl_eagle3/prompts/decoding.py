"""Reads a file as text, or says why it is not text."""

import json
from pathlib import Path

from sgl_eagle3.errors import UserError

MAX_BYTES = 1 << 30
_PIECE_BYTES = 1 << 20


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
