"""A head with its embedding and lm_head, drafting from every token of an answer at once.

Its weights come through the same inert readers as the check's.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.export import write_head
from sgl_eagle3.checkpoint.head import HeadSpec, map_tensors, planned_ids
from sgl_eagle3.checkpoint.source import Folder, Source
from sgl_eagle3.checkpoint.tensors import DTYPES, PLAIN_FLOATS, StoredTensor
from sgl_eagle3.checkpoint.values import read_bytes
from sgl_eagle3.checkpoint.weights import find_embedding, find_tensor
from sgl_eagle3.devices import matmul_dtype, mixed_precision
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.model.attention import UnrolledAttention
from sgl_eagle3.model.head import ALL, Head
from sgl_eagle3.samples import Sample, states_of

_LOGITS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Step:
    """Draft i at step s guesses the same token as draft i + s at step 0."""

    output: Tensor  # [drafts, hidden]: the lm_head's input
    token: Tensor  # [drafts]: the text's next token
    real: Tensor  # [drafts] bool: false where the draft has run past the answer's end
    attention: UnrolledAttention


class Drafter(nn.Module):
    def __init__(self, head: Head, embedding: Tensor, lm_head: Tensor, target_ids: Tensor) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("embedding", embedding, persistent=False)
        self.register_buffer("lm_head", lm_head, persistent=False)
        self.register_buffer("target_ids", target_ids, persistent=False)

    def unroll(self, samples: Sequence[Sample], steps: int) -> Iterator[Step]:
        """Position p pairs the target's states at p with token p + 1, to guess token p + 2."""
        plan, device = self.head.plan, self.lm_head.device

        def packed(parts: Iterator[Tensor]) -> Tensor:
            return torch.cat(list(parts)).to(device)

        lengths = [len(s.tokens) - 2 for s in samples]
        drafted = [len(s.answer) - 1 for s in samples]
        positions = packed(torch.arange(length) for length in lengths)
        remaining = packed(torch.arange(count, 0, -1) for count in drafted)
        rows = packed(torch.arange(n) >= n - d for n, d in zip(lengths, drafted, strict=True))
        tokens = packed(s.tokens[1:-1] for s in samples)
        following = packed(s.answer[1:] for s in samples)
        taps = packed(states_of(s)[:-1, : plan.input_width] for s in samples)

        attend = UnrolledAttention(lengths, drafted, plan.window)
        state = self.head.project(taps.float()).float()
        for step in range(steps):
            embedded = self.embedding[tokens].float()
            output, state = self.head(state, embedded, positions, attend, rows)
            tokens = following.roll(-step)
            yield Step(output, tokens, remaining > step, attend)
            positions, rows = positions[rows] + 1, ALL

    @torch.no_grad()
    def accepted(self, samples: Sequence[Sample], steps: int) -> list[list[int]]:
        """For each sample and answer token: how many of a chain drafted there are right."""
        with mixed_precision(self.lm_head.device):
            right = [
                step.real & (self._guess(step) == step.token)
                for step in self.unroll(samples, steps)
            ]
        counts = torch.stack(right).cumprod(0).sum(0)
        return [part.tolist() for part in counts.split([len(s.answer) - 1 for s in samples])]

    def logits(self, step: Step) -> Iterator[tuple[Tensor, Tensor]]:
        """For a few drafts at a time, with the tokens that they should guess."""
        lm_head = self.lm_head.to(matmul_dtype(self.lm_head.device))
        size = max(1, _LOGITS_AT_ONCE // len(lm_head))
        for output, token in zip(step.output.split(size), step.token.split(size), strict=True):
            yield output.to(lm_head.dtype) @ lm_head.T, token

    def _guess(self, step: Step) -> Tensor:
        return self.target_ids[torch.cat([part.max(-1).indices for part, _ in self.logits(step)])]

    def write(self, plan: Plan, folder: Path, provenance: dict[str, Any] | None = None) -> None:
        """For its owner alone, since a head holds traces of the text that it has learned."""
        tensors = self.head.state_dict()
        if plan.embedding == "head":
            tensors["embed_tokens.weight"] = self.embedding
        if plan.lm_head == "head":
            tensors["lm_head.weight"] = self.lm_head
        tensors = {name: t.to("cpu", getattr(torch, plan.dtype)) for name, t in tensors.items()}
        if plan.token_map != "none":  # both forms, so that every loader finds its own
            tensors |= map_tensors(self.target_ids.tolist(), plan.vocab_size)
            plan = replace(plan, token_map="d2t")
        write_head(plan, tensors, folder, provenance, private=True)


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
            f"{sanitized(stored.name)} of {sanitized(source.name)} is quantized ({stored.dtype})",
            "use the unquantized checkpoint",
        )
    data = read_bytes(source, stored)
    return torch.frombuffer(data, dtype=getattr(torch, DTYPES[stored.dtype][0])).view(stored.shape)
