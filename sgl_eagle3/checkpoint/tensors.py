"""Tensors as a file describes them, and as bytes on their way into another file."""

import ctypes
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sgl_eagle3.checkpoint.names import Shape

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
