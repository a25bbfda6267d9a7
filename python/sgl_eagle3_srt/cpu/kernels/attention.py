"""One attention for prefill, decode, tree verification, draft decode and draft extend."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sgl_eagle3_srt.cpu.kernels.graph import launch, launch_python, new_output
from sgl_eagle3_srt.cpu.kernels.rowwise import accepts

_REFERENCE_QUERIES = 256  # per block, which bounds the reference's score matrix


@dataclass(frozen=True)
class Layout:
    """Where a batch's keys are, and which of them each query sees.

    Without a mask, `lengths` counts a request's queries too, and attention is causal. With one,
    `lengths` counts the prefix, which all queries see, and the mask covers the slots after it.
    """

    table: Tensor  # [pool requests, context] int32: the KV slot of each position
    table_rows: Tensor  # [requests] int64
    lengths: Tensor  # [requests] int64
    query_starts: Tensor  # [requests + 1] int64
    mask: Tensor | None = None  # [requests, most queries, tail] bool


@dataclass(frozen=True)
class Layer:
    k_cache: Tensor  # [slots, kv heads, head dim]
    v_cache: Tensor
    scale: float
    window: int = -1  # earlier positions that a query sees; -1 for all
    sinks: Tensor | None = None  # [heads]
    slot_map: Tensor | None = None  # int64: from the table's slots to this layer's own pool


def attend(
    q: Tensor,  # [tokens, heads x head dim]
    k: Tensor,  # [tokens, kv heads x head dim]
    v: Tensor,
    write_slots: Tensor | None,  # [tokens]: where k and v are stored first
    layout: Layout,
    layer: Layer,
) -> Tensor:
    k_cache, v_cache, mask = layer.k_cache, layer.v_cache, layout.mask
    plain_cache = k_cache.shape == v_cache.shape and k_cache.is_contiguous()
    fits = k.shape[1] == v.shape[1] == k_cache[0].numel()  # the reference words the error otherwise
    if not (plain_cache and fits and accepts(q, k, v, k_cache)):
        return launch_python(attend_in_torch, q, k, v, write_slots, layout, layer)
    _, kv_heads, dim = k_cache.shape
    out = new_output(len(q), q.shape[1], q.dtype)
    launch(
        "attention",
        *(q, k, v, q.stride(0), k.stride(0), v.stride(0), out, k_cache, v_cache),
        None if write_slots is None else write_slots.long().contiguous(),
        *(layer.slot_map, layout.table, layout.table.stride(0), layout.table_rows),
        *(layout.lengths, layout.query_starts, len(layout.query_starts) - 1),
        *((None, 0, 0) if mask is None else (mask, mask.stride(0), mask.shape[2])),
        *(q.shape[1] // dim, kv_heads, dim, layer.window),
        None if layer.sinks is None else layer.sinks.float(),
        float(layer.scale),
    )
    return out


def attend_in_torch(
    q: Tensor, k: Tensor, v: Tensor, write_slots: Tensor | None, layout: Layout, layer: Layer
) -> Tensor:
    def mapped(slots: Tensor) -> Tensor:
        return slots.long() if layer.slot_map is None else layer.slot_map[slots.long()]

    _, kv_heads, dim = layer.k_cache.shape
    if write_slots is not None:
        for cache, new in ((layer.k_cache, k), (layer.v_cache, v)):
            cache[mapped(write_slots)] = new.unflatten(1, (kv_heads, -1)).to(cache.dtype)
    grouped = q.unflatten(1, (kv_heads, -1, dim)).float()
    out = q.new_zeros(*grouped.shape[:3], layer.v_cache.shape[2])
    starts = layout.query_starts.tolist()
    for request in range(len(starts) - 1):
        visible = _visible(layout, request, starts[request + 1] - starts[request], layer.window)
        slots = mapped(layout.table[layout.table_rows[request], : visible.shape[1]])
        keys, values = layer.k_cache[slots].float(), layer.v_cache[slots].float()
        for first in range(0, len(visible), _REFERENCE_QUERIES):
            seen = visible[first : first + _REFERENCE_QUERIES, : len(slots)]
            rows = slice(starts[request] + first, starts[request] + first + len(seen))
            scores = torch.einsum("qhgd,khd->hgqk", grouped[rows], keys) * layer.scale
            scores = scores.masked_fill(~seen, -torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            if layer.sinks is not None:
                total = torch.logaddexp(total, layer.sinks.float().view(kv_heads, -1, 1, 1))
            out[rows] = torch.einsum("hgqk,khd->qhgd", (scores - total).exp(), values)
    return out.flatten(1)


def _visible(layout: Layout, request: int, queries: int, window: int) -> Tensor:
    """[queries, keys] bool"""
    length = int(layout.lengths[request])
    if layout.mask is None:
        length = max(length, queries)  # a graph's padding rows are shorter than their queries
        seen = torch.ones(queries, length, dtype=torch.bool).tril(length - queries)
    else:
        tail = layout.mask[request, :queries]
        seen = torch.cat([torch.ones(queries, length, dtype=torch.bool), tail], 1)
    if window >= 0:  # a query's keys stand at consecutive positions, and it is the last
        seen &= seen.sum(1, keepdim=True) - seen.cumsum(1) <= window
    return seen
