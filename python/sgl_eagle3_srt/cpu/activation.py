"""Whether the CPU platform applies. This runs during `import sglang`, so it imports none of it."""

import logging
import os
from importlib.metadata import entry_points
from importlib.util import find_spec

import torch

from sgl_eagle3.variables import is_off

logger = logging.getLogger(__name__)

NAME = "sgl_eagle3_cpu"  # of the platform, and of its attention backend
_PLATFORM = "sgl_eagle3_srt.cpu.platform.PortableCpuPlatform"
# Accelerators that torch learns of only once their package is imported.
_ACCELERATOR_PACKAGES = ("torch_npu", "torch_musa", "habana_frameworks")


def activate() -> str | None:
    if os.environ.get("SGLANG_PLATFORM") == NAME:
        return _PLATFORM
    if is_off("SGL_EAGLE3_CPU") or os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        return None
    return None if _has_accelerator() or _other_platform_activates() else _PLATFORM


def _has_accelerator() -> bool:
    return (
        torch.cuda.is_available()
        or torch.accelerator.is_available()
        or any(find_spec(package) for package in _ACCELERATOR_PACKAGES)
    )


def _other_platform_activates() -> bool:
    for other in entry_points(group="sglang.srt.platforms"):
        try:
            if other.name != NAME and other.load()() is not None:
                return True
        except Exception:
            logger.debug("platform %s failed; SGLang reports why", other.name)
    return False
