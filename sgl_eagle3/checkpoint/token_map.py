"""The map from draft ids to target ids: the only tensor values that the check reads."""

import struct
from itertools import compress, count

from sgl_eagle3.checkpoint.faults import CheckpointError, too_large
from sgl_eagle3.checkpoint.head import HeadSpec
from sgl_eagle3.checkpoint.plan import Plan
from sgl_eagle3.checkpoint.tensors import TensorBytes
from sgl_eagle3.checkpoint.weights import read_chunks

MAX_TOKENS = 1 << 19
_INTEGERS = {"BOOL": "B", "U8": "B", "I8": "b", "I16": "h", "I32": "i", "I64": "q"}


def ids_from_d2t(head: HeadSpec) -> list[int]:
    return [draft_id + offset for draft_id, offset in enumerate(_integers(head, "d2t"))]


def ids_from_t2d(head: HeadSpec) -> list[int]:
    return list(compress(count(), _integers(head, "t2d")))


def planned_ids(plan: Plan, head: HeadSpec) -> list[int] | None:
    if plan.token_map == "none":
        return None
    return ids_from_d2t(head) if plan.token_map == "d2t" else ids_from_t2d(head)


def is_readable_map(head: HeadSpec, name: str) -> bool:
    tensor = head.tensors.get(name)
    return tensor is not None and tensor.dtype in _INTEGERS and len(tensor.shape) == 1


def map_tensors(ids: list[int], vocab_size: int) -> dict[str, TensorBytes]:
    """`d2t`, and `t2d` where it can say the same: a mask cannot hold another order."""
    offsets = struct.pack(f"<{len(ids)}q", *(token - i for i, token in enumerate(ids)))
    tensors = {"d2t": TensorBytes("I64", (len(ids),), lambda: [offsets])}
    if ids == sorted(set(ids)) and ids[-1] < vocab_size:
        mask = bytearray(vocab_size)
        for token in ids:
            mask[token] = 1
        tensors["t2d"] = TensorBytes("BOOL", (vocab_size,), lambda: [bytes(mask)])
    return tensors


def _integers(head: HeadSpec, name: str) -> tuple[int, ...]:
    if not is_readable_map(head, name):
        message = f"the head stores no {name} that is a list of integers"
        raise CheckpointError("token-map", message, "run `sgl-eagle3 check` on it again")
    tensor = head.tensors[name]
    if tensor.shape[0] > MAX_TOKENS:
        raise too_large(name, "tokens", MAX_TOKENS)
    data = b"".join(read_chunks(head.source, tensor))
    return struct.unpack(f"<{tensor.shape[0]}{_INTEGERS[tensor.dtype]}", data)
