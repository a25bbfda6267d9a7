"""The loss, fused with the lm_head in chunks: no tensor is ever [tokens, vocabulary].

Cross-entropy against a distribution q is logsumexp(output @ W.T) - output . (q @ W). The lm_head W
is frozen, so all that the teacher has to say about a token fits in q @ W, one hidden-sized row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sgl_eagle3.model.attention import QUERY_BLOCK
from sgl_eagle3.samples import Sample

SHARP_POWER = 4.0


@dataclass(frozen=True)
class Objective:
    lm_head: Tensor  # [draft vocabulary, hidden]: the head's
    target_rows: Tensor  # [draft vocabulary, target hidden]: the target's, for the same tokens
    # Acceptance needs the target's first choice; its other choices teach more from each token.
    sharp_share: float
    state_weights: Tensor | None  # [hidden]: of the squared distance to the target's final state


def logits_at_once(device: torch.device) -> int:
    """Enough to fill a GPU, and few enough to stay in a processor's cache."""
    return 1 << (26 if device.type == "cuda" else 22)


def _chunks(tokens: int, lm_head: Tensor) -> list[slice]:
    size = max(1, logits_at_once(lm_head.device) // len(lm_head))
    return [slice(start, start + size) for start in range(0, tokens, size)]


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax, which may take the logits' place, and the log of its sum."""
    if logits.is_cuda:
        from sgl_eagle3.train.softmax_kernel import softmax_in_place

        return logits, softmax_in_place(logits)
    shares = logits.softmax(-1)
    return shares, logits.amax(-1).float() - shares.amax(-1).float().log()


@torch.no_grad()
def teacher_rows(final: Tensor, objective: Objective) -> Tensor:
    """q @ W for each of the target's final states [tokens, target hidden]."""
    lm_head, target_rows = objective.lm_head, objective.target_rows
    rows = lm_head.new_empty(len(final), lm_head.shape[1])
    for chunk in _chunks(len(final), lm_head):
        logits = final[chunk].to(target_rows.dtype) @ target_rows.T
        sharp, _ = _softmax(logits * SHARP_POWER)
        rows[chunk] = _softmax(logits)[0].lerp_(sharp, objective.sharp_share) @ lm_head
    return rows


def fused_loss(
    output: Tensor, final: Tensor, rows: Tensor, weights: Tensor, objective: Objective
) -> Tensor:
    """The weighted sum over tokens. `rows` is `teacher_rows(final)`. It keeps only the gradient."""
    loss: Tensor = _FusedLoss.apply(output, final, rows, weights, objective)
    return loss


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, output: Tensor, final: Tensor, rows: Tensor, weights: Tensor, objective: Objective
    ) -> Tensor:
        lm_head, state_weights = objective.lm_head, objective.state_weights
        gradient, total = torch.empty_like(output), weights.new_zeros(())
        for chunk in _chunks(len(output), lm_head):
            shares, log_sums = _softmax(output[chunk].to(lm_head.dtype) @ lm_head.T)
            losses = log_sums - (output[chunk] * rows[chunk]).sum(-1)
            slopes = (shares @ lm_head).float() - rows[chunk]
            if state_weights is not None:
                distance = output[chunk] - final[chunk]
                losses += (distance.square() * state_weights).sum(-1)
                slopes.addcmul_(distance, state_weights, value=2)
            total += (losses * weights[chunk]).sum()
            gradient[chunk] = slopes * weights[chunk, None]
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * scale, None, None, None, None


def pointing_loss(
    samples: Sequence[Sample], queries: Tensor, keys: Tensor, window: int | None
) -> Tensor:
    """Teaches the first head of each group to find where the text repeats itself.

    A key at position j holds the target's state at token j and the embedding of token j + 1, so one
    layer can copy what followed last time. From the main loss alone, it is slow to find that out.
    The queries and keys are those of the first draft step.
    """
    queries = queries.unflatten(1, (keys.shape[1], -1))[:, :, 0] * keys.shape[-1] ** -0.5
    drafts = queries.split([len(sample.answer) - 1 for sample in samples])
    texts = keys.split([len(sample.tokens) - 2 for sample in samples])
    tokens = (sample.tokens.to(keys.device) for sample in samples)
    # A text's last drafts have the most to point at, and keep the scores linear in its length.
    last = (each[-QUERY_BLOCK:] for each in drafts)
    parts = zip(tokens, last, texts, strict=True)
    return torch.stack([_pointing_in_text(*part, window) for part in parts]).sum()


def _pointing_in_text(tokens: Tensor, queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    positions = torch.arange(len(keys), device=keys.device)
    own = positions[-len(queries) :, None]
    visible = (positions <= own) & (positions > own - (window or len(keys)))
    gives_next = visible & (tokens[positions + 1] == tokens[own + 2])
    repeats = gives_next & (tokens[positions] == tokens[own + 1])
    # With nothing to repeat, the first key is a harmless place to rest.
    right = torch.where(repeats.any(-1, keepdim=True), repeats, gives_next | (positions == 0))
    right &= visible
    right = torch.where(right.any(-1, keepdim=True), right, visible)  # no loss if that is gone too
    scores = torch.einsum("qhd,khd->hqk", queries, keys).float()
    everywhere, there = (scores.where(mask, -torch.inf).logsumexp(-1) for mask in (visible, right))
    return (everywhere - there).mean(0).sum()
