"""SGLang's Llama EAGLE3 head, made to compute what the Plan says."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from sglang.srt.models.llama import LlamaAttention
from sglang.srt.models.llama_eagle3 import LlamaForCausalLMEagle3
from sglang.srt.runtime_context import get_server_args
from torch import Tensor

from sgl_eagle3.check import Plan
from sgl_eagle3.checkpoint.export import MLA_ARCHITECTURE
from sgl_eagle3_srt.base.status import plan_of
from sgl_eagle3_srt.compat.hooks import Around, patched
from sgl_eagle3_srt.compat.protocols import Batch
from sgl_eagle3_srt.models.planned import PlannedHead, norm_the_residual
from sgl_eagle3_srt.models.validate import is_known_head


class Eagle3Head(PlannedHead, LlamaForCausalLMEagle3):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        plan = self.plan
        self._draft_window_size: int | None = window_of(plan, self._draft_window_size)
        for index, layer in enumerate(self.model.layers):
            _adapt_layer(layer, plan, quant_config, f"model.layers.{index}")
            if self._draft_window_size is not None:
                layer.self_attn.attn.sliding_window_size = self._draft_window_size
        if "norm_before_residual" in plan.switches:
            self.model.layers[0].hidden_norm.register_forward_hook(norm_the_residual)
        if not plan.taps:
            self.model.fc = None
        elif plan.fc_in == plan.hidden_size:
            _always_project_taps(self.model)

    @property
    def can_write_draft_kv(self) -> bool:
        """Only in a first layer do keys and values depend on their own position alone."""
        return len(self.model.layers) == 1 and not self.model.is_mrope_enabled

    @torch.no_grad()
    def write_draft_kv(
        self, taps: Tensor, tokens: Tensor, positions: Tensor, slots: Tensor, pool: Any
    ) -> None:
        """Writes the KV that a forward pass would, without its attention, MLP and lm_head."""
        layer = self.model.layers[0]
        state = _projected(self.model, taps) if self.plan.taps else taps.clone()
        embedded = layer.input_layernorm(self.model.embed_tokens(tokens))
        inputs = torch.cat([embedded, layer.hidden_norm(state)], -1)
        _, k, v = layer.self_attn.forward_prepare_native(positions, inputs)
        cached = layer.self_attn.attn
        by_head = (len(k), cached.tp_k_head_num, -1)
        pool.set_kv_buffer(
            cached, slots, k.view(by_head), v.view(by_head), cached.k_scale, cached.v_scale
        )


def window_of(plan: Plan, flag: int | None) -> int | None:
    """The earlier keys that a token sees: --speculative-draft-window-size, else the Plan's."""
    return plan.window - 1 if flag is None and plan.window else flag


def _adapt_layer(layer: Any, plan: Plan, quant_config: Any, prefix: str) -> None:
    """Stock guesses biases from config keys that it shares between tensors, and has no q/k norm."""
    attention, mlp = layer.self_attn, layer.mlp
    hidden, inner = plan.hidden_size, plan.intermediate_size

    def rebuilt(name: str, cls: type, *sizes: Any, bias: bool) -> Any:
        return cls(*sizes, bias=bias, quant_config=quant_config, prefix=f"{prefix}.{name}")

    if plan.qkv_bias:
        sizes = (attention.qkv_proj.input_size, plan.head_dim, plan.heads, plan.kv_heads)
        attention.qkv_proj = rebuilt("self_attn.qkv_proj", QKVParallelLinear, *sizes, bias=True)
    if plan.o_bias != (attention.o_proj.bias is not None):
        widths = (plan.heads * plan.head_dim, hidden)
        attention.o_proj = rebuilt("self_attn.o_proj", RowParallelLinear, *widths, bias=plan.o_bias)
    if plan.mlp_bias:
        mlp.gate_up_proj = rebuilt(
            "mlp.gate_up_proj", MergedColumnParallelLinear, hidden, [inner] * 2, bias=True
        )
        mlp.down_proj = rebuilt("mlp.down_proj", RowParallelLinear, inner, hidden, bias=True)
    if "qk_norm" in plan.switches:
        attention.q_norm = RMSNorm(plan.head_dim, eps=plan.rms_norm_eps)
        attention.k_norm = RMSNorm(plan.head_dim, eps=plan.rms_norm_eps)
        attention.forward_prepare_native = functools.partial(_normed_qkv, attention)


def _normed_qkv(
    attention: LlamaAttention, positions: Tensor, hidden_states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    qkv, _ = attention.qkv_proj(hidden_states)
    q, k, v = qkv.split([attention.q_size, attention.kv_size, attention.kv_size], dim=-1)
    q = attention.q_norm(q.reshape(-1, attention.head_dim)).view(q.shape)
    k = attention.k_norm(k.reshape(-1, attention.head_dim)).view(k.shape)
    return *attention.rotary_emb(positions, q, k), v


def _projected(model: Any, taps: Tensor) -> Tensor:
    if model.input_norm is not None:
        taps = model.input_norm(taps)
    if model.fc_norm is not None:
        parts = zip(model.fc_norm, taps.chunk(len(model.fc_norm), -1), strict=True)
        taps = torch.cat([norm(part) for norm, part in parts], -1)
    return model.fc(taps)


def _always_project_taps(model: Any) -> None:
    """Stock tells taps from its own state by width, and would skip an fc that keeps the width."""
    stock_forward = model.forward

    @functools.wraps(stock_forward)
    def forward(input_ids: Tensor, positions: Tensor, batch: Any, *args: Any, **kwargs: Any) -> Any:
        state = batch.spec_info.hidden_states
        if not batch.forward_mode.is_decode_or_idle():
            state = _projected(model, state)
        with patched(batch.spec_info, "hidden_states", state):
            return stock_forward(input_ids, positions, batch, *args, **kwargs)

    model.forward = forward  # not a module hook, which prefill graphs would skip


@Around("srt.model_loader.utils.get_model_architecture", "model_config")
def choose_class(original: Callable[[Any], Any], model_config: Any) -> tuple[type, str]:
    cls, architecture = original(model_config)
    if plan := plan_of(get_server_args()):
        if cls is LlamaForCausalLMEagle3:
            cls = Eagle3Head
        elif plan.mla and architecture == MLA_ARCHITECTURE:
            # Only now: this import brings all of SGLang's DeepSeek code.
            from sgl_eagle3_srt.models.mla_head import Eagle3MlaHead

            cls = Eagle3MlaHead
    return cls, architecture


@Around(
    "srt.speculative.eagle_worker_v2.EagleDraftWorker._draft_extend_for_prefill",
    "batch target_hidden_states next_token_ids mm_input_embeds",
)
def with_fitting_embeddings(
    original: Callable[..., Any],
    worker: Any,
    batch: Batch,
    target_hidden_states: Tensor,
    next_token_ids: Tensor,
    mm_input_embeds: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Keeps a vision target's embeddings from a head of another width, which they would crash."""
    head = worker.draft_runner.model
    if (
        mm_input_embeds is not None
        and is_known_head(head)
        and mm_input_embeds.shape[-1] != head.config.hidden_size
    ):
        # An image's ids are hashes, far above the vocabulary.
        with torch.no_grad():
            mm_input_embeds = head.model.embed_tokens(
                batch.input_ids.clamp(0, head.config.vocab_size - 1)
            )
    inputs = (batch, target_hidden_states, next_token_ids, mm_input_embeds)
    return original(worker, *inputs, *args, **kwargs)
