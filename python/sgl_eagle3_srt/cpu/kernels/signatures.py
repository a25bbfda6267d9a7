"""What each C kernel takes. C sees only 8-byte words, so a wrong argument would corrupt memory."""

import functools
import struct
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

Argument: TypeAlias = Tensor | int | float | None
Kind: TypeAlias = torch.dtype | type

_KINDS: dict[str, Kind] = {
    "int": int,
    "float": float,
    "bool*": torch.bool,
    "f32*": torch.float32,
    "i32*": torch.int32,
    "i64*": torch.int64,
    "u64*": torch.uint64,
}
_LINEAR = (
    "real* x, int x_stride rows inputs outputs, i64* weight, f32* bias?, "
    "real* y?, f32* unrounded_y?"
)
_NGRAM_STATE = (
    "i32* text after, int capacity slots, i64* factors, int grams longest_gram longest_match, "
    "f32* counts, int cells, i64* match_edges, int edges sureness_levels cost_units"
)
# The fields of each kernel's struct, in order. One that ends in "?" may be None.
# A kernel that takes `real` is built for float32 and bfloat16; its first argument says which.
SIGNATURES = {
    "attention": (
        "real* q k v, int q_stride k_stride v_stride, real* out k_cache v_cache, "
        "i64* write_slots? slot_map?, i32* table, int table_width, "
        "i64* table_rows lengths query_starts, int requests, "
        "bool* mask?, int mask_stride tail heads kv_heads dim window, f32* sinks?, float scale"
    ),
    "coarse_linear": f"{_LINEAR}, i64* coarse is_screening?",
    "linear": _LINEAR,
    "merge": (
        f"{_NGRAM_STATE}, i64* rows lengths tokens parents?, f32* scores, int requests nodes, "
        "i64* candidates merged_tokens merged_parents, bool* looked_up, i64* costs"
    ),
    "move_rows": "u64* buffers, i64* row_bytes, int buffer_count, i64* to from, int moves",
    "note_accepted": (
        f"{_NGRAM_STATE}, i64* rows lengths tokens counts, int requests width, "
        "i64* candidates?, int candidates_each"
    ),
    "rms_norm": "real* x residual? weight y sum?, int rows width, float eps",
    "rotate": (
        "real* q k, int q_stride k_stride q_width k_width rows head_dim, "
        "i64* positions, real* cos_sin, int table_rows rotary_dim"
    ),
    "sample": (
        "f32* scores, int vocabulary, i64* rows requests, int count, "
        "f32* temperatures? top_ps min_ps, i32* top_ks, int seed, i64* tokens"
    ),
    "silu_and_mul": "real* gate_up y, int rows width",
}
_PLAIN = frozenset({int, float, type(None)})


class Parameter(NamedTuple):
    name: str
    kind: Kind
    optional: bool


class _Packing(NamedTuple):
    words: struct.Struct
    tensors: list[int]  # positions among the arguments
    absent: list[int]


def real_of(first: Argument) -> torch.dtype:
    return torch.bfloat16 if getattr(first, "dtype", None) is torch.bfloat16 else torch.float32


def parameters(kernel: str, real: torch.dtype = torch.float32) -> list[Parameter]:
    groups = (group.split() for group in SIGNATURES[kernel].split(","))
    return [
        Parameter(name.removesuffix("?"), _KINDS.get(kind, real), name.endswith("?"))
        for kind, *names in groups
        for name in names
    ]


def pack(kernel: str, arguments: tuple[Argument, ...]) -> bytes:
    """The kernel's struct. Each combination of types is checked once, and looked up after that."""
    words: list[Any] = list(arguments)
    kinds: list[Any] = [  # isinstance is slow for tensors, so it comes second
        t if (t := type(v)) in _PLAIN or not isinstance(v, Tensor) else v.dtype for v in words
    ]
    packing = _checked(kernel, real_of(arguments[0]), *kinds)
    for position in packing.tensors:
        words[position] = words[position].data_ptr()
    for position in packing.absent:
        words[position] = 0
    return packing.words.pack(*words)


@functools.cache
def _checked(kernel: str, real: torch.dtype, *kinds: Kind) -> _Packing:
    declared = parameters(kernel, real)
    if len(kinds) != len(declared):
        raise TypeError(f"the kernel {kernel} takes {len(declared)} arguments, not {len(kinds)}")
    for (name, wanted, optional), kind in zip(declared, kinds, strict=True):
        if kind is not wanted and not (optional and kind is type(None)):
            raise TypeError(f"the kernel {kernel} takes {name} as {wanted}, not as {kind}")
    return _Packing(
        struct.Struct("".join("d" if kind is float else "q" for kind in kinds)),
        [position for position, kind in enumerate(kinds) if isinstance(kind, torch.dtype)],
        [position for position, kind in enumerate(kinds) if kind is type(None)],
    )
