"""SGLang's KV pool, with the one operator that it leaves to the device."""

import torch
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, move_kv_cache_native

from sgl_eagle3_srt.cpu.kernels.graph import launch
from sgl_eagle3_srt.cpu.kernels.library import library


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
