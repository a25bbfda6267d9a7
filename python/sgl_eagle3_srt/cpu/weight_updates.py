"""Keeps the packed weights in step with SGLang's, and releases memory without a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from sgl_eagle3_srt.base.weight_events import on_weights_changed
from sgl_eagle3_srt.compat.patching import patched
from sgl_eagle3_srt.cpu.kernels.packing import repack_weights

on_weights_changed(repack_weights)


def repack_after(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        repack_weights()


def release_memory(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    """SGLang waits for torch's default device, which in a CUDA build is CUDA even without a GPU."""
    with patched(torch, "get_device_module", lambda device=None: torch.cpu):
        return original(manager, request)
