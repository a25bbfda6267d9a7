"""The index of a `torch.save` archive, read without torch and without running its pickle."""

import io
import math
import pickletools
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from sgl_eagle3.checkpoint.faults import CheckpointError, NotUnderstood, damaged, too_large
from sgl_eagle3.checkpoint.tensors import (
    DTYPE_OF_TORCH_NAME,
    StoredTensor,
    is_count,
    is_shape,
    item_bytes,
)
from sgl_eagle3.errors import sanitized

MAX_PICKLE_BYTES = 1 << 19
MAX_READ_BYTES = 4 << 20

_LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_STORAGES = {"Bool": "BOOL", "Byte": "U8", "Char": "I8", "Short": "I16", "Int": "I32"}
_STORAGES |= {"Long": "I64", "Half": "F16", "BFloat16": "BF16", "Float": "F32", "Double": "F64"}
_DTYPES = {f"torch.{kind}Storage": dtype for kind, dtype in _STORAGES.items()}
_DTYPES |= {f"torch.{name}": dtype for name, dtype in DTYPE_OF_TORCH_NAME.items()}
_ZIP_FAULTS = (
    *(zipfile.BadZipFile, zlib.error, struct.error, EOFError),
    *(ValueError, KeyError, OverflowError, RuntimeError),
)

_LITERALS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_VALUES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES"),
}


def read_torch_index(stream: IO[bytes], file: str) -> list[StoredTensor]:
    if _LEGACY_MAGIC in stream.read(32):
        raise NotUnderstood(f"{sanitized(file)} is in the format of torch 1.5 and earlier")
    with open_archive(stream, file) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
        index = next((name for name in sizes if name.endswith("/data.pkl")), None)
        if index is None:
            raise damaged(sanitized(file), "it is a zip archive, but torch.save did not write it")
        with open_member(archive, index) as member:
            pickled = member.read(MAX_PICKLE_BYTES + 1)
        if len(pickled) > MAX_PICKLE_BYTES:
            raise too_large(f"the index of {sanitized(file)}", "bytes", MAX_PICKLE_BYTES)
        try:
            state = load_inert(pickled)
        except UnknownOpcode:
            state = None
    if not isinstance(state, dict):
        raise _not_a_state_dict(file, "its top level")
    folder = index.removesuffix(".pkl")
    return [_tensor(name, value, file, folder, sizes) for name, value in state.items()]


@contextmanager
def open_archive(stream: IO[bytes], file: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(_SmallReads(stream, file)) as archive:
            yield archive
    except _ZIP_FAULTS as error:
        cause = f"it is cut short, or torch.save did not write it ({sanitized(error)})"
        raise damaged(sanitized(file), cause) from None


def open_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    entry = archive.getinfo(name)
    # Python inflates the other methods without a bound, and torch reads none of them.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise zipfile.BadZipFile(f"compression method {entry.compress_type}")
    if not 0 <= entry.header_offset < archive.start_dir:
        raise zipfile.BadZipFile("an entry lies outside the archive")
    return archive.open(entry)


def _tensor(name: str, value: Any, file: str, folder: str, sizes: dict[str, int]) -> StoredTensor:
    match value:
        case Call("torch._utils._rebuild_parameter", (wrapped, *_)):
            value = wrapped
    match value:
        case Call(
            "torch._utils._rebuild_tensor_v2",
            (("storage", Global(kind), str(key), _, _), start, shape, strides, *_),
        ) | Call(
            "torch._utils._rebuild_tensor_v3",
            (("storage", _, str(key), _, _), start, shape, strides, _, _, Global(kind), *_),
        ) if kind in _DTYPES:
            dtype = _DTYPES[kind]
        case _:
            raise _not_a_state_dict(file, sanitized(name))
    are_counts = is_count(start) and is_shape(shape) and is_shape(strides)
    if not are_counts or len(shape) != len(strides):
        raise damaged(sanitized(file), f"{sanitized(name)} has no valid shape")
    member, item = f"{folder}/{key[:100]}", item_bytes(dtype)
    last = start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 not in shape and (last + 1) * item > sizes.get(member, 0):
        raise damaged(sanitized(file), f"the data of {sanitized(name)} is missing or cut short")
    contiguous = all(
        size == 1 or strides[axis] == math.prod(shape[axis + 1 :])
        for axis, size in enumerate(shape)
    )
    return StoredTensor(name, dtype, tuple(shape), file, start * item, member, contiguous)


def _not_a_state_dict(file: str, part: str) -> CheckpointError:
    return CheckpointError(
        "file-not-weights",
        f"{sanitized(file)} holds more than named tensors\n"
        f"{part} is something else, and was not run",
        "save the head alone, with `save_pretrained` or `torch.save(model.state_dict(), ...)`",
    )


class _SmallReads(io.BytesIO):
    """zipfile reads as much as the archive's directory claims to hold, which may be gigabytes."""

    def __init__(self, stream: IO[bytes], file: str) -> None:
        super().__init__()
        self._stream = stream
        self._file = file

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_READ_BYTES:
            raise too_large(f"the directory of {sanitized(self._file)}", "bytes", MAX_READ_BYTES)
        return self._stream.read(MAX_READ_BYTES if size is None or size < 0 else size)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._stream.seek(offset, whence)

    def tell(self) -> int:
        return self._stream.tell()


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Global:
    name: str


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Call:
    """A call that unpickling would have made."""

    function: str
    arguments: tuple[Any, ...]


class UnknownOpcode(Exception):
    """A valid pickle, but of more than a state dict."""


def load_inert(data: bytes) -> Any:
    """Calls become `Call`, dicts keep only their string keys. Raises ValueError if malformed.

    Even with `find_class` replaced, `pickle` would allocate and hash whatever a file asks for.
    """
    machine = _Machine()
    try:
        for opcode, argument, _ in pickletools.genops(data):
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (LookupError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError("its instructions do not fit together") from error


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        push = self.stack.append
        match opcode:
            case _ if opcode in _VALUES:
                push(argument)
            case _ if opcode in _LITERALS:
                push(_LITERALS[opcode])
            case "PROTO" | "FRAME" | "STOP" | "BINPERSID":
                pass  # a persistent id stands for itself
            case "MARK":
                self._marks.append(len(self.stack))
            case "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self.stack[-1]
            case "BINGET" | "LONG_BINGET":
                push(self._memo[argument])
            case "EMPTY_TUPLE":
                push(())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                push(tuple(self._pop(int(opcode[-1]))))
            case "TUPLE":
                push(tuple(self._pop_to_mark()))
            case "EMPTY_LIST":
                push([])
            case "APPEND" | "APPENDS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                self.stack[-1].extend(items)
            case "EMPTY_DICT":
                push({})
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                pairs = zip(items[::2], items[1::2], strict=True)
                self.stack[-1].update((key, value) for key, value in pairs if type(key) is str)
            case "GLOBAL":
                push(Global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                push(Global(".".join(part[:100] for part in self._pop(2))))
            case "REDUCE" | "NEWOBJ":
                push(_call(*self._pop(2)))
            case "BUILD":
                self._pop(1)  # a state dict's `_metadata`
            case _:
                raise UnknownOpcode(opcode)

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())


def _call(function: Any, arguments: Any) -> Any:
    if not isinstance(function, Global) or not isinstance(arguments, tuple):
        raise ValueError("it calls something that is not a function")
    return {} if function.name == "collections.OrderedDict" else Call(function.name, arguments)
