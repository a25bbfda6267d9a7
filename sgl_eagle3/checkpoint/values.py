"""What a head's stored values tell. No torch, whose threads would compete with a server's."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sgl_eagle3.checkpoint.config import Config
from sgl_eagle3.checkpoint.names import by_canonical_name
from sgl_eagle3.checkpoint.source import CONFIG, Folder, Source, read_json
from sgl_eagle3.checkpoint.tensors import DTYPES, StoredTensor
from sgl_eagle3.checkpoint.weights import read_chunks, read_index

_VALUES_AT_ONCE = 1 << 20

Bytes = NDArray[np.uint8]

_ID_LENGTH = 12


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


@dataclass(frozen=True)
class HeadIdentity:
    """Which head this is. All None for weights that no folder is known to hold."""

    id: str | None = None  # a hash of its tensors
    path: str | None = None  # None for a head that was delivered
    provenance: dict[str, Any] | None = None  # as `learn` wrote it

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def identify(head: Path | Source, read: Mapping[str, memoryview] | None = None) -> HeadIdentity:
    """`read` holds, by stored name, the tensors that the caller has in memory already."""
    source, digest = Folder(head.resolve()) if isinstance(head, Path) else head, hashlib.sha256()
    for name, tensor in sorted(by_canonical_name(read_index(source)).items()):
        digest.update(ascii((name, tensor.shape)).encode())
        for chunk in (
            [read[tensor.name]] if read and tensor.name in read else read_chunks(source, tensor)
        ):
            digest.update(chunk)
    # Under --download-dir, SGLang keeps the config apart from the weights.
    config = read_json(source, CONFIG) if source.has(CONFIG) else Config({}, CONFIG)
    provenance = config.section("eagle_config").section("provenance").values
    path = source.name if isinstance(source, Folder) else None
    return HeadIdentity(digest.hexdigest()[:_ID_LENGTH], path, provenance or None)
