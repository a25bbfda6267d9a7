"""The processes that torchrun has started for one run."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from sgl_eagle3.devices import default_device

_T = TypeVar("_T")
# The others wait while rank 0's server loads and answers. torchrun ends them all if one dies.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class TrainGroup:
    rank: int = 0
    count: int = 1
    on_this_node: int = 1
    device: torch.device = torch.device("cpu")

    def broadcast(self, value: _T) -> _T:
        """Rank 0's `value`. Returns only once every rank has asked."""
        return self.all_gather(value)[0]

    def copy_from(self, rank: int, tensor: torch.Tensor) -> None:
        """Overwrites `tensor` with that rank's."""
        if self.count > 1:
            dist.broadcast(tensor, rank)

    def wait_for_all(self) -> None:
        self.all_gather(None)

    def all_gather(self, value: _T) -> list[_T]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values


@contextlib.contextmanager
def join_ranks() -> Iterator[TrainGroup]:
    device = default_device(int(os.environ.get("LOCAL_RANK", 0)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield TrainGroup(device=device)
        return
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE
    )
    try:
        on_this_node = int(os.environ["LOCAL_WORLD_SIZE"])
        yield TrainGroup(dist.get_rank(), dist.get_world_size(), on_this_node, device)
    finally:
        dist.destroy_process_group()
