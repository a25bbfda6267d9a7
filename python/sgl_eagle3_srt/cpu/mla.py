"""Latent attention (MLA) on this platform: one KV head, whose values are part of its keys."""

import torch

from sgl_eagle3_srt.cpu.activation import NAME


def set_up_mla() -> None:
    # Late, because other models need none of SGLang's DeepSeek code.
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    # SGLang would expand the keys of a fresh prompt, and write its cache with a Triton kernel.
    handlers.AttentionBackendRegistry.register(NAME, lambda *_: handlers.AttnForwardMethod.MLA)
    # Its MLA head waits for CUDA, on any device, once it has borrowed the target's embedding.
    torch.cuda.synchronize = torch.cpu.synchronize
