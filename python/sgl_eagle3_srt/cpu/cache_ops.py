"""The KV pool's one operator, and slot bookkeeping for speculation under SGLang's argument names.

These run between graphs on a handful of numbers, where NumPy's calls cost far less than torch's.
"""

from typing import Any

import numpy as np
import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, move_kv_cache_native
from torch import Tensor

from sgl_eagle3_srt.compat.hooks import Replace
from sgl_eagle3_srt.cpu.kernels.graph import launch
from sgl_eagle3_srt.cpu.kernels.library import library

_OPS = "kernels.ops.speculative"


def _ranges(rows: Tensor, starts: Tensor, stops: Tensor) -> zip:  # type: ignore[type-arg]
    return zip(rows.tolist(), starts.tolist(), stops.tolist(), strict=False)


@Replace(
    "srt.mem_cache.allocation.assign_req_to_token_pool_func",
    "start_offset end_offset out_cache_loc",
)
def assign_slots(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    end_offset: Tensor,
    out_cache_loc: Tensor,
    batch_size: int,
) -> None:
    """Deals freshly allocated slots out to each request's positions."""
    table, slots, used = req_to_token.numpy(), out_cache_loc.numpy(), 0
    for row, start, stop in _ranges(req_pool_indices, start_offset, end_offset):
        table[row, start:stop] = slots[used : used + stop - start]
        used += stop - start


@Replace("srt.mem_cache.allocation.get_last_loc", "req_to_token")
def last_slots(req_to_token: Tensor, rows: Tensor, lengths: Tensor) -> Tensor:
    """Each request's last slot, or -1 if it has none."""
    return torch.where(lengths > 0, req_to_token[rows, lengths - 1], -1).to(lengths.dtype)


def extend_slots(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    end_offset: Tensor,
    batch_size: int,
    draft_token_num: int,
    **_: Any,
) -> Tensor:
    """The slots of each request's positions from start to end, packed."""
    table = req_to_token.numpy()
    spans = _ranges(req_pool_indices, start_offset, end_offset)
    found = np.concatenate([table[row, start:stop] for row, start, stop in spans])
    slots = np.zeros(batch_size * draft_token_num, np.int64)
    slots[: len(found)] = found
    return torch.from_numpy(slots)


@Replace(f"{_OPS}.cache_locs.assign_draft_cache_locs_contiguous_func", "topk num_cols")
def draft_slots(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    seq_lens: Tensor,
    out_cache_loc: Tensor,
    topk: int,
    num_cols: int,
    **_: Any,
) -> None:
    """The slots past each request's end that its draft branches write."""
    columns = seq_lens.numpy()[:, None] + np.arange(topk * num_cols)
    out_cache_loc.numpy()[:] = req_to_token.numpy()[req_pool_indices.numpy()[:, None], columns].flat


@Replace(f"{_OPS}.cache_locs.fill_front_out_cache_loc_func", "num_front")
def front_slots(num_front: Tensor, out_cache_loc: Tensor, front_out_cache_loc: Tensor) -> None:
    """The first slots of each request's verify window, where its accepted path belongs."""
    windows = out_cache_loc.numpy().reshape(len(num_front), -1)
    front = windows[np.arange(windows.shape[1]) < num_front.numpy()[:, None]]
    front_out_cache_loc.numpy()[: len(front)] = front


@Replace(f"{_OPS}.eagle.fill_accept_out_cache_loc_func", "accept_index")
def accepted_slots(
    accept_index: Tensor, out_cache_loc: Tensor, accept_out_cache_loc: Tensor, size: int
) -> None:
    """The slots where the accepted nodes are now."""
    nodes = accept_index.numpy()
    accepted = out_cache_loc.numpy()[nodes[nodes >= 0]]
    accept_out_cache_loc.numpy()[: len(accepted)] = accepted


@Replace(f"{_OPS}.eagle.fill_bonus_tokens_func", "accept_stride")
def bonus_tokens(
    accept_tokens: Tensor,
    accept_lens: Tensor,
    bonus_tokens: Tensor,
    accept_stride: int,
    batch_size: int,
) -> None:
    """The last token of each accepted path, which is the target's own."""
    paths = accept_tokens.numpy().reshape(batch_size, accept_stride)
    bonus_tokens.numpy()[:] = paths[np.arange(batch_size), accept_lens.numpy() - 1]


class CpuKVPool(MHATokenToKVPool):
    def _init_kv_copy_and_warmup(self) -> None:
        self._kv_copy_config = None

    def _move_kv_cache_impl(self, tgt_loc: torch.Tensor, src_loc: torch.Tensor) -> None:
        to, source = tgt_loc.long().contiguous(), src_loc.long().contiguous()
        if library() is None:
            move_kv_cache_native(self.k_buffer, self.v_buffer, to, source)
        else:
            buffers = (self.data_ptrs, self.data_strides, len(self.data_ptrs))
            launch("move_rows", *buffers, to, source, to.numel())
