"""Latent attention (MLA) on this platform: one KV head, whose values are part of its keys."""

from typing import Any

import torch
from sglang.srt.layers.rotary_embedding.factory import get_rope

from sgl_eagle3_srt.cpu.activation import NAME


def any_rope(*settings: Any) -> Any:
    """SGLang's factory for a CPU builds only YaRN. Its last argument is the device."""
    return get_rope(*settings[:-1])


def set_up_mla() -> None:
    # Late, because other models need none of SGLang's DeepSeek code.
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    # SGLang would expand the keys of a fresh prompt, and write its cache with a Triton kernel.
    handlers.AttentionBackendRegistry.register(NAME, lambda *_: handlers.AttnForwardMethod.MLA)
    # Its MLA head waits for CUDA, on any device, once it has borrowed the target's embedding.
    torch.cuda.synchronize = torch.cpu.synchronize
