"""A head that has learned nothing. It settles the sizes of those that `learn` makes."""

import math
import random
import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from sgl_eagle3.checkpoint import Plan, Tree, required_tensors
from sgl_eagle3.checkpoint.export import write_head
from sgl_eagle3.checkpoint.head import map_tensors
from sgl_eagle3.checkpoint.names import Shape
from sgl_eagle3.checkpoint.tensors import DTYPE_OF_TORCH_NAME, TensorBytes, item_bytes
from sgl_eagle3.errors import UserError

# Not zero, by which FP8 would divide, and so small that no state overflows.
_WEIGHT = 2**-10
_PERIOD = 65_537  # a prime, so that a matrix's rows differ


def write_blank_head(plan: Plan, window: int | None, out: Path) -> None:
    """The same Plan gives the same weights, and so the same head id on every replica."""
    if (size := plan.recommended) and size.topk > 1:  # it pays only where a governor can shrink it
        plan = replace(plan, recommended=Tree.chain(size.steps), recommended_largest=size)
        if plan.draft_vocab_size < size.topk:
            cause = f"--draft-vocab-size is too small for a tree of {size.topk} branches"
            raise UserError(cause, "raise it, or leave it out")
    dtype = DTYPE_OF_TORCH_NAME[plan.dtype]
    noise = _encoded(random.Random(0).choices((_WEIGHT, -_WEIGHT), k=_PERIOD), dtype)
    ones = _encoded([1] * plan.hidden_size, dtype)
    tensors = {
        name: _tiled(ones if name.endswith("norm.weight") else noise, dtype, shape)
        for name, shape in required_tensors(plan).items()
    }
    if plan.token_map != "none":
        tensors |= map_tensors(list(range(plan.draft_vocab_size)), plan.vocab_size)
    date = datetime.now(UTC).isoformat(timespec="seconds")
    provenance = {"version": "1", "date": date, "blank": True, "history": []}
    write_head(replace(plan, recommended_window=window), tensors, out, provenance)


def _encoded(values: Sequence[float], dtype: str) -> bytes:
    if dtype == "BF16":  # the upper half of a float32
        return b"".join(struct.pack("<f", value)[2:] for value in values)
    return struct.pack(f"<{len(values)}{'e' if dtype == 'F16' else 'f'}", *values)


def _tiled(tile: bytes, dtype: str, shape: Shape) -> TensorBytes:
    def chunks() -> Iterator[bytes]:
        size = math.prod(shape) * item_bytes(dtype)
        return (tile[: size - start] for start in range(0, size, len(tile)))

    return TensorBytes(dtype, shape, chunks)
