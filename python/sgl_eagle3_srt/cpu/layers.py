"""Routes SGLang's layers to the kernels. What they cannot take goes on to SGLang's torch code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod
from sglang.srt.layers.rotary_embedding.base import RotaryEmbedding
from sglang.srt.layers.rotary_embedding.factory import get_rope
from sglang.srt.layers.rotary_embedding.rope_variant import DeepseekScalingRotaryEmbedding
from torch import Tensor

from sgl_eagle3_srt.compat.hooks import Around, Replace
from sgl_eagle3_srt.cpu.activation import NAME
from sgl_eagle3_srt.cpu.kernels import rowwise
from sgl_eagle3_srt.cpu.kernels.graph import launch_python
from sgl_eagle3_srt.cpu.kernels.linear import Accuracy, linear


@Replace("srt.layers.quantization.unquant.UnquantizedLinearMethod.apply", "layer x bias")
def apply_linear(_method: object, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, layer.weight, bias, accuracy=_accuracy_of(layer))


@Around("srt.layers.logits_processor.LogitsProcessor._compute_lm_head", "hidden_states lm_head")
def apply_lm_head(
    original: Callable[..., Tensor], processor: Any, x: Tensor, head: Any, *args: Any, **kwargs: Any
) -> Tensor:
    is_plain = type(getattr(head, "quant_method", None)) is UnquantizedEmbeddingMethod
    if is_plain and rowwise.accepts(x, head.weight):
        # The largest logit of a shard, or of rows with padding, need not be a token's.
        is_whole = len(head.weight) <= processor.vocab_size and head.tp_size == 1
        accuracy = _accuracy_of(processor) if is_whole else Accuracy.EXACT
        return linear(x, head.weight, unrounded=True, accuracy=accuracy)
    return original(processor, x, head, *args, **kwargs)


@Around("srt.layers.moe.fused_moe_native.moe_forward_native")
def apply_experts(original: Callable[..., Tensor], *args: Any) -> Tensor:
    """SGLang's torch experts route on the host, so a graph must run them anew each time."""
    return launch_python(original, *args)


def _accuracy_of(module: torch.nn.Module) -> Accuracy:
    """As `choose_accuracy` has marked it."""
    accuracy: Accuracy = vars(module).get("eagle3_accuracy", Accuracy.EXACT)
    return accuracy


def _plain_linear(layer: torch.nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _rms_norm(
    norm: Any,
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    quant_linear: object = None,
) -> Any:
    is_plain = post_residual_addition is None and norm.variance_size_override is None
    if is_plain and x.shape[-1] == norm.hidden_size and rowwise.accepts(x, norm.weight):
        if residual is None:
            return rowwise.rms_norm(x, norm.weight, norm.variance_epsilon)
        if residual.shape == x.shape and rowwise.accepts(x, residual):
            return rowwise.add_rms_norm(x, residual, norm.weight, norm.variance_epsilon)
    return norm.forward_native(x, residual, post_residual_addition)


def _silu_and_mul(activation: Any, x: Tensor) -> Any:
    return rowwise.silu_and_mul(x) if rowwise.accepts(x) else activation.forward_native(x)


def _rotate(rope: Any, positions: Tensor, q: Tensor, k: Tensor, *rest: Any, **named: Any) -> Any:
    is_plain = rope.is_neox_style and all(extra is None for extra in (*rest, *named.values()))
    if is_plain and q.ndim == k.ndim == 2 and rowwise.accepts(q, k, rope.cos_sin_cache):
        rowwise.rotate_(q, k, positions, rope.cos_sin_cache, rope.head_size)
        return q, k
    return rope.forward_native(positions, q, k, *rest, **named)


def _rotate_latent(rope: Any, positions: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """Without interleaving, SGLang's torch code adds an axis that its attention cannot take."""
    rotated_q, rotated_k = rope.forward_native(positions, q, k)
    return rotated_q.view(q.shape), rotated_k.view(k.shape)


# By the method that a kernel stands in for, so a subclass that computes otherwise keeps its own.
_KERNELS: dict[object, Callable[..., Any]] = {
    RMSNorm.forward_native: _rms_norm,
    SiluAndMul.forward_native: _silu_and_mul,
    RotaryEmbedding.forward_native: _rotate,
    DeepseekScalingRotaryEmbedding.forward_native: _rotate_latent,
}


def use_kernels(model: torch.nn.Module) -> None:
    if any(hasattr(module, "kv_b_proj") for module in model.modules()):
        _set_up_mla()
    module: Any
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.forward = functools.partial(_plain_linear, module)
        elif kernel := _KERNELS.get(getattr(type(module), "forward_native", None)):
            module._forward_method = functools.partial(kernel, module)


@Replace("srt.layers.rotary_embedding.factory.get_rope_cpu", "device")
def any_rope(*settings: Any) -> Any:
    """SGLang's factory for a CPU builds only YaRN. Its last argument is the device."""
    return get_rope(*settings[:-1])


def _set_up_mla() -> None:
    """Latent attention has one KV head, whose values are part of its keys."""
    # Late, because other models need none of SGLang's DeepSeek code.
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    # SGLang would expand the keys of a fresh prompt, and write its cache with a Triton kernel.
    handlers.AttentionBackendRegistry.register(NAME, lambda *_: handlers.AttnForwardMethod.MLA)
    # Its MLA head waits for CUDA, on any device, once it has borrowed the target's embedding.
    torch.cuda.synchronize = torch.cpu.synchronize
