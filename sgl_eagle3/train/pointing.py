"""Teaches some attention heads to find where the text repeats itself.

A key at position j holds the target's state at token j and the embedding of token j + 1, so one
layer can copy what followed last time. From the main loss alone, it is slow to find that out.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sgl_eagle3.model import Head
from sgl_eagle3.model.attention import QUERY_BLOCK
from sgl_eagle3.samples import Sample

_COPIED_LOGIT = 8.0
_RIDGE = 1e-2  # of the mean variance; real embeddings have directions with almost none


def pointing_loss(
    samples: Sequence[Sample], queries: Tensor, keys: Tensor, window: int | None
) -> Tensor:
    """For the first head of each group, from the first draft step's queries and keys."""
    queries = queries.unflatten(1, (keys.shape[1], -1))[:, :, 0] * keys.shape[-1] ** -0.5
    drafts = queries.split([len(sample.answer) - 1 for sample in samples])
    texts = keys.split([len(sample.tokens) - 2 for sample in samples])
    tokens = (sample.tokens.to(keys.device) for sample in samples)
    # A text's last drafts have the most to point at, and keep the scores linear in its length.
    last = (each[-QUERY_BLOCK:] for each in drafts)
    parts = zip(tokens, last, texts, strict=True)
    return torch.stack([_text_loss(*part, window) for part in parts]).sum()


def _text_loss(tokens: Tensor, queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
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


@torch.no_grad()
def start_copying(head: Head, embedding: Tensor, lm_head: Tensor) -> None:
    """Makes attending to a token raise that token's logit.

    Queries and keys then have a gradient towards repeating the text from the first update on.
    It is solved on the device that holds the two matrices.
    """
    plan, attention = head.plan, head.layers[0].self_attn
    embedded = F.rms_norm(embedding, embedding.shape[1:])
    embedded, lm_head = embedded - embedded.mean(0), lm_head - lm_head.mean(0)
    variances, axes = torch.linalg.eigh(embedded.T @ embedded / len(embedded))
    values = min(plan.kv_heads * plan.head_dim, plan.hidden_size)
    # The values are the embedding's main axes, whitened; o_proj turns them back into logits.
    encode = axes[:, -values:] * variances[-values:].clamp(min=_RIDGE).rsqrt()
    gram = lm_head.T @ lm_head
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean().clamp(min=1e-12))
    decode = torch.linalg.solve(gram, lm_head.T @ (embedded @ encode))
    decode *= _COPIED_LOGIT / values / head.norm.weight[:, None].clamp(min=_RIDGE).to(decode.device)
    attention.v_proj.weight[:values, : plan.hidden_size] = encode.T
    decode = F.pad(decode, (0, plan.kv_heads * plan.head_dim - values))
    by_group = attention.o_proj.weight.view(plan.hidden_size, plan.kv_heads, -1, plan.head_dim)
    by_group[:, :, 0] = decode.unflatten(1, (plan.kv_heads, -1))
