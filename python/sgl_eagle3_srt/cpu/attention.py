"""SGLang's attention backend interface, over the one attention in kernels/attention.py."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.arg_groups.choices import add_deterministic_attention_backend_choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import TreeMaskMode, VerifyMask
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import attention_backends, get_spec
from sglang.srt.server_args import add_attention_backend_choices
from torch import Tensor

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, SetUp
from sgl_eagle3_srt.cpu.activation import NAME
from sgl_eagle3_srt.cpu.kernels.attention import Layer, Layout, attend


class CpuAttentionBackend(AttentionBackend):
    """Reads lengths straight from the batch, which in a graph is the runner's own buffers."""

    verifies_ragged_trees = supports_ragged_verify_graph = True

    def __init__(self, model_runner: Any, branch_mask: Tensor | None = None) -> None:
        super().__init__()
        self.req_to_token_pool = model_runner.req_to_token_pool
        self.token_to_kv_pool = model_runner.token_to_kv_pool
        self.max_context_len = model_runner.model_config.context_len
        self._branch_mask = branch_mask
        self._layout: Layout | None = None
        self._verify_mask = None
        nodes = get_spec().speculative_num_draft_tokens
        if nodes and not model_runner.is_draft_worker:
            requests = len(self.req_to_token_pool.req_to_token)
            masks = torch.ones(requests * nodes * nodes, dtype=torch.bool)
            self._verify_mask = VerifyMask(masks, TreeMaskMode.QLEN_ONLY, requests)
            self.ragged_starts = torch.zeros(requests + 1, dtype=torch.long)

    @property
    def verify_mask(self) -> VerifyMask | None:
        return self._verify_mask

    def support_triton(self) -> bool:
        return False

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """There is no state beyond the runner's buffers and the verify mask."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if ragged := versions.ragged_layout(forward_batch):
            starts = ragged.padded_to_bucket(padded_bs=forward_batch.batch_size).qo_indptr_device
            self.ragged_starts[: len(starts)] = starts
        if in_capture:
            self.init_forward_metadata(forward_batch)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        mode, requests = forward_batch.forward_mode, forward_batch.batch_size
        if mode.is_idle():
            return
        mask = None
        if self._branch_mask is not None:
            mask = self._branch_mask.expand(requests, -1, -1)
        elif mode.is_target_verify():
            assert self._verify_mask is not None
            nodes = forward_batch.spec_info.draft_token_num
            mask = self._verify_mask.buffer[: requests * nodes * nodes].view(-1, nodes, nodes)

        if versions.ragged_layout(forward_batch):
            starts = self.ragged_starts[: requests + 1]
        elif mask is not None:
            starts = torch.arange(requests + 1) * mask.shape[1]
        elif mode.is_decode():
            starts = torch.arange(requests + 1)
        elif mode.is_draft_extend_v2():  # at capture, extend_seq_lens holds the draft runner's ones
            starts = torch.arange(requests + 1) * forward_batch.spec_info.num_tokens_per_req
        else:
            starts = F.pad(forward_batch.extend_seq_lens.cumsum(0), (1, 0))
        rows, lengths = forward_batch.req_pool_indices.long(), forward_batch.seq_lens.long()
        self._layout = Layout(self.req_to_token_pool.req_to_token, rows, lengths, starts, mask)

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if layer.logit_cap or layer.is_cross_attention or layer.attn_type != AttentionType.DECODER:
            raise NotImplementedError(
                f"{NAME} has causal self-attention without a logit cap; "
                "try --attention-backend torch_native"
            )
        assert self._layout is not None
        pool, window = self.token_to_kv_pool, layer.sliding_window_size
        has_own_pool = isinstance(pool, SWAKVPool) and pool.layers_mapping[layer.layer_id][1]
        cache = Layer(
            pool.get_key_buffer(layer.layer_id),
            pool.get_value_buffer(layer.layer_id),
            layer.scaling,
            -1 if window is None else window,
            sinks,
            pool.full_to_swa_index_mapping if has_own_pool else None,
        )
        slots = forward_batch.out_cache_loc if save_kv_cache else None
        return attend(q.flatten(1), k.flatten(1), v.flatten(1), slots, self._layout, cache)

    forward_decode = forward_extend


class CpuDraftBackend(AttentionBackend):
    """One backend for each draft step. Branch b owns the slots from b x steps past the prefix."""

    def __init__(self, model_runner: Any, topk: int, steps: int) -> None:
        super().__init__()
        slots = torch.arange(topk * steps)
        own = slots // steps == torch.arange(topk)[:, None]
        masks = [own & (slots % steps <= step) for step in range(steps - 1)]
        self.attn_backends = [CpuAttentionBackend(model_runner, mask) for mask in masks]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """There is no state beyond the runner's buffers."""

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if in_capture:
            self.init_forward_metadata(forward_batch)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)


@SetUp("srt.layers.attention.attention_registry.register_attention_backend")
def register() -> None:
    register_attention_backend(NAME)(CpuAttentionBackend)
    add_attention_backend_choices([NAME])
    add_deterministic_attention_backend_choices([NAME])


def _is_chosen(factory: Any) -> bool:
    return bool((factory.draft_attn_backend or attention_backends()[1]) == NAME)


@Around("srt.speculative.draft_utils.DraftBackendFactory.create_decode_backend")
def create_draft_decode_backend(original: Callable[[Any], Any], factory: Any) -> Any:
    if not _is_chosen(factory) or factory.speculative_num_steps <= 1:
        return original(factory)
    return CpuDraftBackend(factory.draft_model_runner, factory.topk, factory.speculative_num_steps)


@Around("srt.speculative.draft_utils.DraftBackendFactory.create_draft_extend_backend")
def create_draft_extend_backend(original: Callable[[Any], Any], factory: Any) -> Any:
    if not _is_chosen(factory):
        return original(factory)
    return CpuAttentionBackend(factory.draft_model_runner)
