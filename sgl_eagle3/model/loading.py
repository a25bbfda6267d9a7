"""Weights from checkpoints, through the same inert readers as the check."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.head import HeadSpec, planned_ids
from sgl_eagle3.checkpoint.source import Folder, Source
from sgl_eagle3.checkpoint.tensors import DTYPES, PLAIN_FLOATS, StoredTensor
from sgl_eagle3.checkpoint.values import read_bytes
from sgl_eagle3.checkpoint.weights import find_embedding, find_tensor
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.model.drafter import Drafter
from sgl_eagle3.model.head import Head


@dataclass(frozen=True)
class TargetWeights:
    """The two matrices that a head may borrow. The rest of the target is never read."""

    embedding: Tensor
    lm_head: Tensor

    @classmethod
    def load(cls, folder: Path) -> "TargetWeights":
        source = Folder(folder)
        values = load_tensor(source, find_embedding(source))
        untied = find_tensor(source, "lm_head.weight")
        return cls(values, load_tensor(source, untied) if untied else values)


def load_drafter(plan: Plan, stored: HeadSpec, target: TargetWeights) -> Drafter:
    def load(name: str) -> Tensor:
        return load_tensor(stored.source, stored.tensors[name])

    head = Head(plan)
    head.load_state_dict({name: load(name) for name in head.state_dict()})
    ids = torch.tensor(planned_ids(plan, stored) or range(plan.draft_vocab_size))
    embedding = load("embed_tokens.weight") if plan.embedding == "head" else target.embedding
    lm_head = load("lm_head.weight") if plan.lm_head == "head" else target.lm_head[ids]
    return Drafter(head, embedding, lm_head, ids)


def load_tensor(source: Source, stored: StoredTensor) -> Tensor:
    if stored.dtype not in PLAIN_FLOATS:
        raise UserError(
            f"{shown(stored.name)} of {shown(source.name)} is quantized ({stored.dtype})",
            "use the unquantized checkpoint",
        )
    data = read_bytes(source, stored)
    return torch.frombuffer(data, dtype=getattr(torch, DTYPES[stored.dtype][0])).view(stored.shape)
