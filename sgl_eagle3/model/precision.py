"""The precision in which a device multiplies fastest."""

import torch


def matmul_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 is several times faster than float32 where it is native, and slower elsewhere."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def mixed_precision(device: torch.device) -> torch.autocast:
    is_native = matmul_dtype(device) == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=is_native)
