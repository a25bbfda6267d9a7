"""Whether the CPU platform applies. This runs during `import sglang`."""

import logging
import os
import pkgutil
from importlib.metadata import entry_points
from importlib.util import find_spec

import torch

from sgl_eagle3.devices import check_cpu_is_intended
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.variables import is_off
from sgl_eagle3_srt.compat.tier import IS_TOO_OLD

logger = logging.getLogger(__name__)

NAME = "sgl_eagle3_cpu"  # of the platform, and of its attention backend
_PLATFORM = "sgl_eagle3_srt.cpu.platform.PortableCpuPlatform"
# Accelerators that torch learns of only once their package is imported.
_ACCELERATOR_PACKAGES = ("torch_npu", "torch_musa", "habana_frameworks")


def activate() -> str | None:
    if os.environ.get("SGLANG_PLATFORM") == NAME:
        return _PLATFORM
    if IS_TOO_OLD or is_off("SGL_EAGLE3_CPU") or os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        return None
    if _has_accelerator() or _other_platform_activates():
        return None
    try:
        pkgutil.resolve_name(_PLATFORM)
    except (ImportError, AttributeError):  # SGLang would let that break its own import
        logger.debug("the CPU platform does not fit this SGLang", exc_info=True)
        return None
    try:
        check_cpu_is_intended()
    except UserError as error:  # SGLang then stops, but knows no cause
        logger.error("sgl-eagle3: %s", error)
        return None
    return _PLATFORM


def require_cpu(device: str) -> None:
    """The platform is chosen before SGLang reads --device."""
    if device != "cpu":
        raise UserError(
            f"the launch asks for --device {sanitized(device)}, "
            "but only the CPU platform is active",
            "see that torch can use that device, and that SGLANG_PLATFORM is unset; "
            "or drop the flag to serve on the CPU",
        )


def is_active() -> bool:
    from sglang.srt.platforms import current_platform

    return _PLATFORM.endswith(f".{type(current_platform).__name__}")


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
