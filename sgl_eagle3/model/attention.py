"""Attention for drafts that start at every position of a text at once."""

from collections import defaultdict

import torch
from torch import Tensor


class UnrolledAttention:
    """Call it once for each layer and step, on sequences that are packed end to end.

    Step 0 brings keys for every token. Drafts start from each sequence's last `drafted` tokens.
    A draft sees step 0's keys up to its start, and then only its own keys, as it does when served.
    """

    def __init__(self, lengths: list[int], drafted: list[int], window: int | None = None) -> None:
        self._lengths, self._drafted, self._window = lengths, drafted, window
        self._seen: defaultdict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self._seen[layer].append((k, v))
        (text_keys, text_values), *own = self._seen[layer]
        q = q.unflatten(1, (k.shape[1], -1)) * q.shape[-1] ** -0.5  # [tokens, kv heads, group, dim]
        counts = self._drafted if len(q) == sum(self._drafted) else self._lengths
        texts = zip(text_keys.split(self._lengths), text_values.split(self._lengths), strict=True)
        parts = [
            self._over_text(queries, keys, values, step=len(own))
            for queries, (keys, values) in zip(q.split(counts), texts, strict=True)
        ]
        out, total = (torch.cat(part) for part in zip(*parts, strict=True))
        for key, value in own[-self._window :] if self._window else own:
            score = (q * key[:, :, None]).sum(-1, keepdim=True)
            out = torch.lerp(out, value[:, :, None], (score - total).sigmoid())
            total = torch.logaddexp(total, score)
        return out.flatten(1, 2)

    def _over_text(self, q: Tensor, k: Tensor, v: Tensor, step: int) -> tuple[Tensor, Tensor]:
        """The output, and the log of the softmax's sum."""
        positions = torch.arange(len(k), device=q.device)
        age = positions[-len(q) :, None] - positions
        hidden = (age < 0) | (age + step >= self._window) if self._window else age < 0
        scores = torch.einsum("qhgd,khd->hgqk", q, k).masked_fill(hidden, -1e30)
        weights = scores.softmax(-1)
        # Cheaper than logsumexp, which would take every exponential again.
        top, at = scores.max(-1, keepdim=True)
        total = top - weights.gather(-1, at).log()
        return torch.einsum("hgqk,khd->qhgd", weights, v), total.permute(2, 0, 1, 3)
