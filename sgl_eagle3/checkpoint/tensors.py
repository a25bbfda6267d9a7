"""Tensors as a file describes them, and the safetensors format that holds them.

That format's library needs a whole local file, and torch for bfloat16.
"""

import ctypes
import json
import math
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

from sgl_eagle3.checkpoint.faults import (
    DOWNLOAD_AGAIN,
    CheckpointError,
    NotUnderstood,
    damaged,
    too_large,
)
from sgl_eagle3.checkpoint.names import Shape
from sgl_eagle3.errors import sanitized

# safetensors' name: (torch's name, bytes per item)
DTYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "I8": ("int8", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "I16": ("int16", 2),
    "U16": ("uint16", 2),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "I32": ("int32", 4),
    "U32": ("uint32", 4),
    "F32": ("float32", 4),
    "I64": ("int64", 8),
    "U64": ("uint64", 8),
    "F64": ("float64", 8),
}
DTYPE_OF_TORCH_NAME = {torch_name: name for name, (torch_name, _) in DTYPES.items()}
PLAIN_FLOATS = ("F16", "BF16", "F32", "F64")
MAX_DIMENSIONS = 8
_CHUNK_BYTES = 64 << 20  # `string_at` takes its size as a C int

MAX_HEADER_BYTES = 2 << 20
_LENGTH = struct.Struct("<Q")
_UNREAD_DTYPES = ("F4", "F6_E2M3", "F6_E3M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "C64")


def item_bytes(dtype: str) -> int:
    return DTYPES[dtype][1]


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_shape(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) <= MAX_DIMENSIONS
        and all(is_count(size) for size in value)
    )


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies. `offset` counts from the start of `member` in a zip, else of `file`."""

    name: str
    dtype: str
    shape: Shape
    file: str
    offset: int
    member: str | None = None
    contiguous: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape) * item_bytes(self.dtype)


@dataclass(frozen=True)
class TensorBytes:
    """A tensor to write. `chunks` yields its bytes in order, so none need be whole in memory."""

    dtype: str
    shape: Shape
    chunks: Callable[[], Iterable[bytes]]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * item_bytes(self.dtype)

    @classmethod
    def from_torch(cls, tensor: Any) -> "TensorBytes":
        """Uses only the tensor's own methods, since this package never imports torch."""

        def chunks() -> Iterator[bytes]:
            dense = tensor.detach().cpu().contiguous()
            size = dense.numel() * dense.element_size()
            for start in range(0, size, _CHUNK_BYTES):
                yield ctypes.string_at(dense.data_ptr() + start, min(_CHUNK_BYTES, size - start))

        dtype = DTYPE_OF_TORCH_NAME[str(tensor.dtype).removeprefix("torch.")]
        return cls(dtype, tuple(tensor.shape), chunks)


def read_safetensors_index(stream: IO[bytes], file: str) -> list[StoredTensor]:
    file_size = stream.seek(0, 2)
    stream.seek(0)
    start = stream.read(_LENGTH.size + 1)
    if len(start) <= _LENGTH.size or start[-1:] != b"{":
        raise damaged(sanitized(file), "it does not begin with a safetensors header")
    (length,) = _LENGTH.unpack_from(start)
    body = _LENGTH.size + length
    if body > file_size:
        raise _cut_short(file, file_size, body)
    if length > MAX_HEADER_BYTES:
        raise too_large(f"the header of {sanitized(file)}", "bytes", MAX_HEADER_BYTES)
    stream.seek(_LENGTH.size)
    try:
        header = json.loads(stream.read(length).decode())
    except (ValueError, RecursionError) as error:
        raise damaged(sanitized(file), f"its header is not JSON: {sanitized(error)}") from None
    header.pop("__metadata__", None)
    tensors = [_entry(name, entry, file, body) for name, entry in header.items()]
    _check_coverage(tensors, file, body, file_size)
    return tensors


def _entry(name: str, entry: Any, file: str, body: int) -> StoredTensor:
    match entry:
        case {"dtype": str(dtype)} if dtype in _UNREAD_DTYPES:
            raise NotUnderstood(f"{sanitized(name)} is stored as {dtype}")
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [begin, end]} if (
            dtype in DTYPES and is_shape(shape) and is_count(begin) and is_count(end)
        ):
            tensor = StoredTensor(name, dtype, tuple(shape), file, body + begin)
            if tensor.size == end - begin:
                return tensor
    raise damaged(sanitized(file), f"the type, shape and offsets of {sanitized(name)} do not agree")


def _check_coverage(tensors: list[StoredTensor], file: str, body: int, file_size: int) -> None:
    """The library refuses gaps, overlaps and trailing bytes, but only after the target loads."""
    end = body
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size)):
        if tensor.offset != end:
            raise damaged(
                sanitized(file), f"{sanitized(tensor.name)} does not follow the tensor before it"
            )
        end += tensor.size
    if end > file_size:
        raise _cut_short(file, file_size, end)
    if end < file_size:
        raise damaged(sanitized(file), f"{file_size - end:,} bytes follow its last tensor")


def _cut_short(file: str, found: int, expected: int) -> CheckpointError:
    return CheckpointError(
        "file-cut-short",
        f"{sanitized(file)} is cut short\n"
        f"it has {found:,} bytes; its header calls for {expected:,}",
        DOWNLOAD_AGAIN,
    )


def write_safetensors(
    stream: IO[bytes], tensors: Mapping[str, TensorBytes], metadata: dict[str, str] | None = None
) -> None:
    stream.writelines(safetensors_chunks(tensors, metadata))


def safetensors_chunks(
    tensors: Mapping[str, TensorBytes], metadata: dict[str, str] | None = None
) -> Iterator[bytes]:
    # Widest items first keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: (-item_bytes(tensors[name].dtype), name))
    header: dict[str, Any] = {"__metadata__": metadata or {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        offsets = [end, end + tensor.size]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        end += tensor.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield _LENGTH.pack(len(text)) + text
    for name in names:
        written = 0
        for chunk in tensors[name].chunks():
            written += memoryview(chunk).nbytes
            yield chunk
        if written != tensors[name].size:
            raise ValueError(f"{name} gave {written} bytes; its shape needs {tensors[name].size}")
