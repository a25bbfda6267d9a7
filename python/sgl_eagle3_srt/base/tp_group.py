"""Votes among the tensor-parallel ranks, so that they fail, and fall back, together.

A rank that fails says so in its next vote, wherever its peers cast theirs. Then every rank raises
`RankFailure` and none votes again on the way out, so all have cast the same number of votes.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist
from sglang.srt.runtime_context import get_exec, get_parallel

from sgl_eagle3.errors import sanitized
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.base.watchdog import PATIENCE_SECONDS, StartupWatchdog

_T = TypeVar("_T")

_CPU_IS_FULL = "DefaultCPUAllocator: can't allocate memory"  # in a plain RuntimeError
# Healthy ranks may be minutes apart, loading weights or compiling kernels.
_TIMEOUT = timedelta(minutes=30)
# As long as SGLang waits for a slow rank after loading. The watchdog ends a plain deadlock sooner.
_TIMEOUT_AFTER_FAULT = timedelta(minutes=8)


def gather_in_replica(value: _T) -> list[_T]:
    """From the ranks that share a batch. Only those are sure to act between the same two steps."""
    values, parallel = [value], get_parallel()
    if parallel.attn_tp_size > 1:
        values = parallel.attn_tp_group.all_gather_object(value)
    if parallel.attn_cp_size > 1:
        parts = parallel.attn_cp_group.all_gather_object(values)
        values = [each for part in parts for each in part]
    return values


def gather_in_step(value: _T) -> list[_T]:
    """From the ranks that meet a control request together, while others may be in a step."""
    parallel = get_parallel()
    is_local = parallel.enable_dp_attention_local_control_broadcast or parallel.attn_dp_size == 1
    if is_local or get_exec().moe.elastic_ep_backend:
        return gather_in_replica(value)
    return list(parallel.tp_group.all_gather_object(value))


@dataclass(frozen=True)
class Fault:
    rank: int
    stage: str
    cause: str
    out_of_memory: bool = False

    def __str__(self) -> str:
        return f"rank {self.rank} failed in {self.stage}: {self.cause}"


class RankFailure(Exception):
    """Raised on every rank at once. Not a RuntimeError, which SGLang would reword."""

    def __init__(self, faults: list[Fault]) -> None:
        super().__init__(faults[0])
        self.faults = faults

    def facts(self) -> list[str]:
        """A line for each distinct cause."""
        ranks: dict[tuple[str, str], list[str]] = {}
        for fault in self.faults:
            ranks.setdefault((fault.stage, fault.cause), []).append(str(fault.rank))
        return [f"rank {', '.join(on)}, {stage}: {cause}" for (stage, cause), on in ranks.items()]


class TpGroup:
    """All of torch.distributed's world: under DP attention, every attention group."""

    def __init__(self, device: str) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._device = torch.get_device_module(device)
        # Groups of our own, since the model's may be stuck in the step that failed.
        self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.count > 1 else None
        self.watchdog = StartupWatchdog()

    def all_gather(self, value: _T) -> list[_T]:
        values = [value] * self.count
        if self._group is not None:
            dist.all_gather_object(values, value, self._group)
        return values

    def start_broadcast(self, numbers: list[int]) -> Callable[[], list[int]]:
        """Returns at once. Calling the result gives rank 0's numbers, on every rank."""
        shared = torch.tensor(numbers, device="cpu")
        sending = dist.broadcast(shared, 0, self._group, async_op=True)

        def received() -> list[int]:
            sending.wait()
            return list(shared.tolist())

        return received

    @contextlib.contextmanager
    def sync_errors(self, stage: str) -> Iterator[None]:
        """Either all ranks pass this block, or all raise `RankFailure`, or all exit."""
        fault = None
        try:
            yield
        except RankFailure:
            raise
        except Exception as error:
            logger.debug("%s failed", stage, exc_info=True)
            fault = self._describe(stage, error)
        # Outside the handler, so that the traceback lets go of the failed step's memory.
        self.vote(fault)

    def vote(self, fault: Fault | None = None) -> None:
        failures = torch.tensor([int(fault is not None)], device="cpu")
        if self._group is not None:
            if fault:
                self.watchdog.announce_fault(str(fault))
            try:
                ballot = dist.all_reduce(failures, group=self._group, async_op=True)
                ballot.wait(_TIMEOUT_AFTER_FAULT if fault else _TIMEOUT)
            except RuntimeError as error:
                lost = f"rank {self.rank} lost its peers in a vote: {sanitized(error)}"
                self.watchdog.abort(f"{fault}; its peers never voted" if fault else lost)
            self.watchdog.votes += 1
        if failures:
            faults = [found for found in self.all_gather(fault) if found]
            # On a GPU a healthy rank has only queued its half of the step, and that may never end.
            self._settle_device(faults[0])
            self.vote()  # no rank steps down until all are known to be able to
            raise RankFailure(faults)

    def stop(self, reason: str) -> NoReturn:
        """Every rank calls this, and the first one speaks for all."""
        if self.rank != 0:
            time.sleep(PATIENCE_SECONDS)
        self.watchdog.abort(reason)

    def _describe(self, stage: str, error: Exception) -> Fault:
        # SGLang wraps a capture's error in advice about memory.
        cause = error.__context__ if type(error) is Exception and error.__context__ else error
        fault = Fault(
            self.rank,
            stage,
            f"{type(cause).__name__}: {sanitized(cause)}",
            isinstance(cause, torch.OutOfMemoryError | MemoryError) or _CPU_IS_FULL in str(cause),
        )
        self._settle_device(fault)
        return fault

    def _settle_device(self, fault: Fault) -> None:
        device = f"{fault}; the device of rank {self.rank}"
        with self.watchdog.deadline(f"{device} does not answer"):
            try:
                self._device.synchronize()
            except Exception:
                self.watchdog.abort(f"{device} stays in an error state")
