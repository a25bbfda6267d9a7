"""Sends numbers to a device and times its work, without waiting for its stream."""

import time
from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device) -> Tensor:
    """A copy from pageable memory may wait for all that is queued, so this one is pinned."""
    tensor = torch.as_tensor(values, device="cpu")
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Stopwatch:
    """Starts when it is made. On an accelerator it never waits."""

    def __init__(self, device: str) -> None:
        self._device = None if device == "cpu" else torch.get_device_module(device)
        self._start = self._end = self._now()

    def stop(self) -> None:
        self._end = self._now()

    @property
    def seconds(self) -> float | None:
        """None until the device has come to the step's end."""
        if self._device is None:
            return float(self._end - self._start)
        return self._start.elapsed_time(self._end) / 1000 if self._end.query() else None

    def _now(self) -> Any:
        if self._device is None:
            return time.perf_counter()
        event = self._device.Event(enable_timing=True)
        event.record()
        return event
