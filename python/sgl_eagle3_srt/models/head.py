"""SGLang's EAGLE3 head, made to compute what the Plan says and to load any dialect's tensors."""

import functools
from collections.abc import Callable, Iterable, Iterator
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
from sgl_eagle3.checkpoint import canonical_name, required_tensors
from sgl_eagle3_srt.base.status import plan_of
from sgl_eagle3_srt.compat.patching import patched

Weights = Iterable[tuple[str, Tensor]]

_BORROWABLE = ("embed_tokens.weight", "lm_head.weight")


class Eagle3Head(LlamaForCausalLMEagle3):
    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        plan = plan_of(get_server_args())
        assert plan is not None
        self.plan = plan
        # Held back until the ranks vote: raising in the loader would strand peers at its barrier.
        self.load_error: Exception | None = None
        self._has_loaded = False

        self._draft_window_size: int | None = window_of(plan, self._draft_window_size)
        for index, layer in enumerate(self.model.layers):
            _adapt_layer(layer, plan, quant_config, f"model.layers.{index}")
            if self._draft_window_size is not None:
                layer.self_attn.attn.sliding_window_size = self._draft_window_size
        if "norm_before_residual" in plan.switches:
            self.model.layers[0].hidden_norm.register_forward_hook(_norm_the_residual)
        if not plan.taps:
            self.model.fc = None
        elif plan.fc_in == plan.hidden_size:
            _always_project_taps(self.model)

    def set_embed(self, embed: Tensor) -> None:
        if self.plan.embedding == "target":
            super().set_embed(embed)

    def set_embed_and_head(self, embed: Tensor, head: Tensor) -> None:
        own = self.model.embed_tokens.weight
        super().set_embed_and_head(own if self.plan.embedding == "head" else embed, head)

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

    def load_weights(self, weights: Weights) -> None:
        if self._has_loaded:
            super().load_weights(list(self._updated(weights)))  # all are checked before any loads
            return
        self._has_loaded = True
        missing = required_tensors(self.plan)
        try:
            super().load_weights(self._planned(weights, missing))
            if missing:
                raise ValueError(f"the head's files no longer hold {', '.join(missing)}")
        except Exception as error:
            self.load_error = error

    def _planned(self, weights: Weights, missing: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
        """The tensors that the Plan uses, under SGLang's names; struck from `missing` in turn."""
        plan, shapes = self.plan, required_tensors(self.plan)
        for stored_name, tensor in weights:
            name = canonical_name(stored_name)
            if name in ("d2t", "t2d"):
                if name != plan.token_map:
                    continue
                name, tensor = "d2t", tensor.long() if name == "d2t" else _offsets(tensor)
            elif stored_name in plan.unused_tensors or name not in shapes and not plan.quantization:
                continue
            if not plan.quantization and tensor.shape != shapes[name]:
                found, planned = list(tensor.shape), list(shapes[name])
                raise ValueError(f"{name} is {found} on disk, and {planned} in the Plan")
            missing.pop(name, None)
            if plan.quantization:  # packed weights go by other names
                missing.pop(f"{name.rpartition('.')[0]}.weight", None)
            yield name, tensor

    def _updated(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """An update while serving brings any subset, and may use SGLang's own fused names."""
        plan, shapes = self.plan, required_tensors(self.plan)
        for sent_name, tensor in weights:
            name = canonical_name(sent_name)
            if name == plan.token_map == "t2d":
                name, tensor = "d2t", _offsets(tensor)
            if name == "d2t":
                tensor = tensor.cpu()  # SGLang adds it to a range on the host
            elif sent_name in plan.unused_tensors or name in _BORROWABLE and name not in shapes:
                continue
            if name in shapes and tensor.shape != shapes[name] and not plan.quantization:
                sent, served = list(tensor.shape), list(shapes[name])
                raise ValueError(f"{name} is {sent}, and the served head's is {served}")
            yield name, tensor


def window_of(plan: Plan, flag: int | None) -> int | None:
    """The earlier keys that a token sees: --speculative-draft-window-size, else the head's own."""
    return plan.sliding_window - 1 if flag is None and plan.sliding_window else flag


def _offsets(t2d: Tensor) -> Tensor:
    target_ids = t2d.nonzero().flatten()
    return target_ids - torch.arange(len(target_ids), device=t2d.device)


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


def _norm_the_residual(_norm: object, inputs: tuple[Tensor, ...], normed: Tensor) -> None:
    """The layer has taken its input as the residual, so that is overwritten in place."""
    inputs[0].copy_(normed)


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


def choose_class(original: Callable[[Any], Any], model_config: Any) -> tuple[type, str]:
    cls, architecture = original(model_config)
    if cls is LlamaForCausalLMEagle3 and plan_of(get_server_args()):
        cls = Eagle3Head
    return cls, architecture
