"""Two changes to transformers' decoding that halve its cost on large batches."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import sdpa_mask

_GROUPED_ATTENTION = "sgl_eagle3_grouped"


class _ReservedLayer(DynamicLayer):
    """Appends in place, where the stock layer copies the whole cache for every token."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._stores: list[Tensor] = []  # keys and values: [batch, kv heads, capacity, width]

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        new = keys.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
            self._stores = [
                part.new_empty(*part.shape[:2], self._capacity, part.shape[3])
                for part in (keys, values)
            ]
        for store, part in zip(self._stores, (keys, values), strict=True):
            store[:, :, start : start + new] = part
        return self._expose(start + new)

    def reorder_cache(self, indices: Tensor) -> None:
        self._stores = [store[indices] for store in self._stores]
        self._expose(self.get_seq_length())

    def _expose(self, length: int) -> tuple[Tensor, Tensor]:
        keys, values = (store[:, :, :length] for store in self._stores)
        self.keys, self.values = keys, values
        return keys, values


def reserved_cache(model: PreTrainedModel, capacity: int) -> DynamicCache:
    cache = DynamicCache(config=model.config)
    cache.layers = [
        _ReservedLayer(capacity) if type(layer) is DynamicLayer else layer for layer in cache.layers
    ]
    return cache


def _grouped_attention(
    _module: torch.nn.Module,
    query: Tensor,  # [batch, heads, new, head dim]
    key: Tensor,  # [batch, kv heads, seen, head dim]
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    batch, heads, new, head_dim = query.shape
    if new > 1:
        out = F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2), None
    # A group's heads become the rows of one query, so each key is read once.
    query = query.reshape(batch, key.shape[1], -1, head_dim)
    out = F.scaled_dot_product_attention(query, key, value, mask, scale=scaling)
    return out.reshape(batch, 1, heads, -1), None


def use_grouped_attention(model: PreTrainedModel) -> None:
    """Models that need more than SDPA offers (sinks, for one) keep their own attention."""
    if model.config._attn_implementation == "sdpa":
        AttentionInterface.register(_GROUPED_ATTENTION, _grouped_attention)
        AttentionMaskInterface.register(_GROUPED_ATTENTION, sdpa_mask)
        model.set_attn_implementation(_GROUPED_ATTENTION)
