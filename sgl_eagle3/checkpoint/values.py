"""A stored tensor's values, without torch, whose threads would compete with a running server's."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sgl_eagle3.checkpoint.source import Source
from sgl_eagle3.checkpoint.tensors import DTYPES, StoredTensor
from sgl_eagle3.checkpoint.weights import read_chunks

_VALUES_AT_ONCE = 1 << 20

Bytes = NDArray[np.uint8]


def read_bytes(source: Source, stored: StoredTensor) -> Bytes:
    """A bytearray would be zeroed under the GIL, which stalls every other thread."""
    data, at = np.empty(stored.size, np.uint8), 0
    for chunk in read_chunks(source, stored):
        data[at : at + len(chunk)] = np.frombuffer(chunk, np.uint8)
        at += len(chunk)
    return data


def is_finite(data: Bytes, dtype: str) -> bool:
    return all(np.isfinite(part).all() for part in _as_float32(data, dtype))


def value_digest(data: Bytes, dtype: str) -> bytes:
    """The same for the same values in any dtype."""
    digest = hashlib.sha256()
    for part in _as_float32(data, dtype):
        digest.update(part.data)
    return digest.digest()


def _as_float32(data: Bytes, dtype: str) -> Iterator[NDArray[np.float32]]:
    values = data.view("uint16" if dtype == "BF16" else DTYPES[dtype][0])
    for start in range(0, len(values), _VALUES_AT_ONCE):
        part = values[start : start + _VALUES_AT_ONCE]
        if dtype == "BF16":  # the upper half of a float32
            part = (part.astype(np.uint32) << 16).view(np.float32)
        yield part.astype(np.float32, copy=False)
