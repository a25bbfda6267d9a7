"""Sends numbers to a device without waiting for its stream."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for all that is queued, so this one is pinned."""
    tensor = torch.as_tensor(values, device="cpu")
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
