"""A stored tensor's values, without torch, whose threads would compete with a running server's."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sgl_eagle3.checkpoint.source import Source
from sgl_eagle3.checkpoint.tensors import DTYPES, StoredTensor
from sgl_eagle3.checkpoint.weights import read_chunks

_VALUES_AT_ONCE = 1 << 20


def read_bytes(source: Source, stored: StoredTensor) -> bytearray:
    data, at = bytearray(stored.size), 0
    for chunk in read_chunks(source, stored):
        data[at : at + len(chunk)] = chunk
        at += len(chunk)
    return data


def is_finite(data: bytearray, dtype: str) -> bool:
    return all(np.isfinite(part).all() for part in _as_float32(data, dtype))


def value_digest(data: bytearray, dtype: str) -> bytes:
    """The same for the same values in any dtype."""
    digest = hashlib.sha256()
    for part in _as_float32(data, dtype):
        digest.update(part.data)
    return digest.digest()


def _as_float32(data: bytearray, dtype: str) -> Iterator[NDArray[np.float32]]:
    values = np.frombuffer(data, "uint16" if dtype == "BF16" else DTYPES[dtype][0])
    for start in range(0, len(values), _VALUES_AT_ONCE):
        part = values[start : start + _VALUES_AT_ONCE]
        if dtype == "BF16":  # the upper half of a float32
            part = (part.astype(np.uint32) << 16).view(np.float32)
        yield part.astype(np.float32, copy=False)
