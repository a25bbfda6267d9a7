"""Attention for drafts that start at every position of a text at once."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

QUERY_BLOCK = 256
WHOLE_LENGTH = 2 * QUERY_BLOCK  # a text up to this long is attended to at once


class UnrolledAttention:
    """Call it once for each layer and step, on sequences that are packed end to end.

    Step 0 brings keys for every token. Drafts start from each sequence's last `drafted` tokens.
    A draft sees step 0's keys up to its start, and then only its own keys, as it does when served.
    """

    first: tuple[Tensor, Tensor]  # the queries and keys of the first call

    def __init__(self, lengths: list[int], drafted: list[int], window: int | None = None) -> None:
        self._lengths, self._drafted, self._window = lengths, drafted, window
        self._seen: defaultdict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not self._seen:
            self.first = q, k
        self._seen[layer].append((k, v))
        (text_keys, text_values), *own = self._seen[layer]
        q = q.unflatten(1, (k.shape[1], -1)) * q.shape[-1] ** -0.5  # [tokens, kv heads, group, dim]
        counts = self._drafted if len(q) == sum(self._drafted) else self._lengths
        reach = self._window - len(own) if self._window else None
        texts = zip(text_keys.split(self._lengths), text_values.split(self._lengths), strict=True)
        parts = [
            part
            for queries, (keys, values) in zip(q.split(counts), texts, strict=True)
            for part in attend_in_blocks(queries, keys, values, reach)
        ]
        out, total = (torch.cat(part).float() for part in zip(*parts, strict=True))
        for key, value in own[-self._window :] if self._window else own:
            score = (q * key[:, :, None]).sum(-1, keepdim=True)
            out = torch.lerp(out, value[:, :, None].float(), (score - total).sigmoid())
            total = torch.logaddexp(total, score)
        return out.flatten(1, 2)


def attend_in_blocks(
    q: Tensor, k: Tensor, v: Tensor, reach: int | None
) -> list[tuple[Tensor, Tensor]]:
    """`attend`, holding the scores of one block at a time: the backward pass makes them again."""
    if len(k) <= WHOLE_LENGTH:
        return [attend(q, k, v, reach)]
    parts, stop = [], len(k)
    # Longest first: malloc can then reuse each block's memory for the next.
    for block in reversed(q.split(QUERY_BLOCK)):
        seen = slice(0 if reach is None else max(0, stop - len(block) - max(reach, 0)), stop)
        parts.append(checkpoint(attend, block, k[seen], v[seen], reach, use_reentrant=False))
        stop -= len(block)
    return parts[::-1]


def attend(q: Tensor, k: Tensor, v: Tensor, reach: int | None) -> tuple[Tensor, Tensor]:
    """The last tokens' queries over the `reach` keys up to each. Also gives the log-sums."""
    positions = torch.arange(len(k), device=q.device)
    own = positions[-len(q) :, None]
    hidden = positions > own if reach is None else (positions > own) | (positions <= own - reach)
    scores = torch.einsum("qhgd,khd->hgqk", q, k).float().masked_fill_(hidden, -1e30)
    weights, total = _Softmax.apply(scores)
    return torch.einsum("hgqk,khd->qhgd", weights, v), total.permute(2, 0, 1, 3)


class _Softmax(torch.autograd.Function):
    """`softmax` and `logsumexp` together, taking each exponential once."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> tuple[Tensor, Tensor]:
        weights = scores.softmax(-1)
        ctx.save_for_backward(weights)
        return weights, scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()

    @staticmethod
    def backward(ctx: Any, by_weights: Tensor, by_total: Tensor) -> Tensor:
        (weights,) = ctx.saved_tensors
        shares = by_weights * weights
        return shares.addcmul_(weights, by_total - shares.sum(-1, keepdim=True))
