"""The target in transformers, on one device. Its states are kept while it answers.

A reserved cache and grouped attention halve the cost of decoding a large batch.
"""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    Cache,
    DynamicCache,
    PreTrainedModel,
)
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import sdpa_mask

from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.target import read_target
from sgl_eagle3.devices import matmul_dtype
from sgl_eagle3.model.target import auto_class_of, collect_taps, decoder_of
from sgl_eagle3.samples import SHORTEST_CUT, GoOn, Sample, TokenIds, to_the_end

_PREFILL_TOKENS = 1024  # per pass, which also bounds the scores of an attention that is not fused
_DROP_FINISHED_AT = 0.08  # dropping rows copies the KV cache, so wait for this share of them

_GROUPED_ATTENTION = "sgl_eagle3_grouped"


class TransformersTeacher:
    def __init__(
        self, folder: Path, taps: Sequence[int], stops: Collection[int], device: torch.device
    ) -> None:
        family, auto = read_target(Folder(folder)).family, auto_class_of(folder)
        dtype = AutoConfig.from_pretrained(folder, trust_remote_code=False).dtype
        if device.type == "cpu" and dtype != matmul_dtype(device):
            dtype = torch.float32
        model = auto.from_pretrained(folder, dtype=dtype or "auto", trust_remote_code=False)
        self._model = model.to(device).eval().requires_grad_(False)
        use_grouped_attention(model)
        self._device = device
        self._stops = torch.tensor(list(stops), dtype=torch.long, device=device)
        self._tapped: list[Tensor] = []
        collect_taps(model, family, taps, self._tapped)
        self._family, self._decoder = family, decoder_of(model)

    @torch.no_grad()
    def read(self, texts: list[Tensor]) -> list[Tensor]:
        return [self._read(text.to(self._device)[None]) for text in texts]

    def _read(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        cache, real = reserved_cache(self._model, length), torch.ones_like(tokens, dtype=torch.bool)
        spans = ((at, at + _PREFILL_TOKENS) for at in range(0, length, _PREFILL_TOKENS))
        parts = (self._forward(tokens[:, a:b], real[:, :b], cache)[0] for a, b in spans)
        return torch.cat([part[0].cpu() for part in parts])

    @torch.no_grad()
    def answer(
        self, prompts: list[TokenIds], max_new_tokens: int, go_on: GoOn = to_the_end
    ) -> list[Sample]:
        batch, width = len(prompts), max(map(len, prompts))
        total = width + max_new_tokens
        cache = reserved_cache(self._model, total)
        # Rows are [shared prefix, padding, rest]. A window would count that padding as text,
        # and so would a recurrent state.
        is_plain = self._family.attention == "full" and not any(cache.is_sliding)
        shared = _shared_prefix(prompts) if is_plain else 0
        tokens = torch.zeros(batch, total, dtype=torch.long, device=self._device)
        real = torch.ones_like(tokens, dtype=torch.bool)
        for row, prompt in enumerate(prompts):
            real[row, shared : shared + width - len(prompt)] = False
            tokens[row, :width][real[row, :width]] = tokens.new_tensor(prompt)
        states: Tensor | None = None  # [batch, total, (taps + 1) x hidden]

        def advance(rows: Tensor, start: int, stop: int) -> Tensor:
            nonlocal states
            new, final = self._forward(tokens[rows, start:stop], real[rows, :stop], cache)
            if states is None:
                states = new.new_empty(batch, total, new.shape[-1])
            states[rows, start:stop] = new
            return final

        rows = torch.arange(batch, device=self._device)
        if shared:
            advance(rows[:1], 0, shared)
            assert states is not None
            states[1:, :shared] = states[:1, :shared]
            cache.reorder_cache(torch.zeros_like(rows))
        chunk = max(1, _PREFILL_TOKENS // batch)
        for start in range(shared, width, chunk):
            final = advance(rows, start, min(start + chunk, width))

        ends, lm_head = torch.full_like(rows, total), self._model.get_output_embeddings()
        for at in range(width, total):
            tokens[rows, at] = lm_head(final).max(-1).indices  # argmax is slower
            stopped = rows[torch.isin(tokens[rows, at], self._stops)]
            ends[stopped] = ends[stopped].clamp(max=at + 1)
            if not go_on(int((ends > at).sum())) and at + 1 - width >= SHORTEST_CUT:
                ends.clamp_(max=at + 1)
            going = (ends[rows] > at + 1).nonzero()[:, 0]
            if len(going) == 0:
                break
            if len(going) <= (1 - _DROP_FINISHED_AT) * len(rows):
                rows = rows[going]
                cache.reorder_cache(going)
            final = advance(rows, at, at + 1)

        assert states is not None
        real &= torch.arange(total, device=self._device) < ends[:, None]
        return [
            Sample(tokens[row, keep].cpu(), states[row, keep][:-1].cpu(), len(prompts[row]))
            for row, keep in enumerate(real)
        ]

    def _forward(self, tokens: Tensor, real: Tensor, cache: Cache) -> tuple[Tensor, Tensor]:
        """Returns the states to store, and each row's last state at full precision."""
        self._tapped.clear()
        positions = (real.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        final = self._decoder(
            tokens, attention_mask=real, position_ids=positions, past_key_values=cache
        ).last_hidden_state
        return torch.cat([*self._tapped, final], -1).bfloat16(), final[:, -1]


def _shared_prefix(prompts: list[TokenIds]) -> int:
    """Tokens that all prompts start with (the system prompt), leaving each at least one."""
    common = os.path.commonprefix(prompts)  # type: ignore[type-var]
    return min(len(common), min(map(len, prompts)) - 1)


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
