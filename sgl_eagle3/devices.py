"""Where a run computes, and in which precision."""

import logging
import os
from pathlib import Path

import torch

from sgl_eagle3.errors import UserError, sanitized

logger = logging.getLogger(__name__)

_ROOT = Path("/")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_TO_USE_THE_CPU = 'to use the CPU, set CUDA_VISIBLE_DEVICES=""'


def default_device(index: int = 0) -> torch.device:
    """Tells a machine without a GPU from one whose GPU torch cannot use."""
    if torch.cuda.is_available():
        return torch.device("cuda", index)
    check_cpu_is_intended()
    return torch.device("cpu")


def check_cpu_is_intended() -> None:
    """For when torch has no GPU. Raises if this process was given one.

    If only the host has one, it warns: a container may have been started without it on purpose.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if _has_device_files():
        raise UserError(
            f"this machine has a GPU, but torch cannot use it\n  {_torchs_reason()}",
            f"install a driver and a build of torch that match; or, {_TO_USE_THE_CPU}",
        )
    if _has_nvidia_card():
        logger.warning(
            "sgl-eagle3: running on the CPU, since no driver serves this machine's NVIDIA GPU "
            "here. Remedy: load the driver, or give the container the GPU; or, %s",
            _TO_USE_THE_CPU,
        )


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


def _has_device_files() -> bool:
    # Any AMD laptop has /dev/kfd, so it counts only where torch was built for it.
    return any(_ROOT.glob("dev/kfd" if torch.version.hip else "dev/nvidia[0-9]*"))


def _has_nvidia_card() -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in _ROOT.glob("sys/bus/pci/devices/*/vendor")
    )


def _torchs_reason() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return sanitized(error)
    return "torch.cuda.is_available() is false"
