"""What DP attention and disaggregation ask of a device. SGLang has these for accelerators only."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.distributed import parallel_state as stock
from sglang.srt.model_executor import forward_batch_info
from torch import Tensor

from sgl_eagle3_srt.compat.hooks import Around, Replace, patched


def _group(name: str) -> Any:
    return stock._groups[name]()


@Replace("srt.distributed.parallel_state.reg_all_gather_into_tensor")
def all_gather(output: Tensor, input: Tensor, group_name: str) -> None:
    _group(group_name)._all_gather_into_tensor(output, input)


@Replace("srt.distributed.parallel_state.reg_reduce_scatter_tensor")
def reduce_scatter(output: Tensor, input: Tensor, group_name: str) -> None:
    _group(group_name)._reduce_scatter_tensor(output, input)


@Replace("srt.distributed.parallel_state.inplace_all_reduce")
def all_reduce(tensor: Tensor, group_name: str) -> None:
    _group(group_name)._all_reduce_in_place(tensor)


@Replace("srt.layers.dp_attention.memcpy", "sz offset_src")
def copy_rows(
    dst: Tensor, src: Tensor, dim: int, offset: Tensor, sz: Tensor, offset_src: bool
) -> None:
    """`sz` rows, from or to `offset`. Neither is read on the host, so a graph can replay this."""
    if len(src):
        rows = torch.arange(len(dst))
        sources = rows + offset if offset_src else rows - offset
        counted = rows if offset_src else sources
        is_copied = ((counted >= 0) & (counted < sz)).view(-1, *[1] * (dst.ndim - 1))
        dst.copy_(torch.where(is_copied, src[sources.clamp(0, len(src) - 1)], dst))


@Around("srt.model_executor.forward_batch_info.ForwardBatch.prepare_mlp_sync_batch")
def without_pinning(original: Callable[..., None], batch: Any, model_runner: Any) -> None:
    """SGLang 0.5.23 pins the ranks' token counts, unless it runs on its own CPU engine."""
    backend = model_runner.attn_backend
    backend.get_cpu_graph_seq_len_fill_value = backend.get_cuda_graph_seq_len_fill_value
    with patched(forward_batch_info, "_is_cpu", True):
        original(batch, model_runner)


@Around("srt.disaggregation.utils.get_kv_class")
def without_events(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Some senders have KV slots copied to the host behind a CUDA event. They are there already."""
    cls = original(*args, **kwargs)
    if hasattr(cls, "supports_host_tensor_indices"):
        cls.supports_host_tensor_indices = False
    return cls
