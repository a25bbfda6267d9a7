"""The precision in which a device multiplies fastest."""

import torch


def matmul_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 is several times faster than float32 where it is native, and slower elsewhere."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32
