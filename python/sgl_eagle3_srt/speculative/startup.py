"""The scheduler's start-up, stage by stage. A draft that fails in any leaves a plain server."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_device

from sgl_eagle3_srt.base.reporting import announce
from sgl_eagle3_srt.base.status import Status, status_of
from sgl_eagle3_srt.base.tp_group import RankFailure, TpGroup
from sgl_eagle3_srt.compat.hooks import Around
from sgl_eagle3_srt.compat.protocols import Scheduler
from sgl_eagle3_srt.speculative import fallback
from sgl_eagle3_srt.speculative.agreement import agree

Stage = Callable[[Any], None]

_current: tuple[TpGroup, Status] | None = None  # a process has one scheduler


def current() -> tuple[TpGroup, Status]:
    assert _current is not None, "the EAGLE3 worker is built only by a starting scheduler"
    return _current


@Around("srt.managers.scheduler.Scheduler.init_model_worker")
def start(original: Stage, scheduler: Scheduler) -> None:
    global _current
    status = status_of(scheduler.server_args)
    if status is None:
        original(scheduler)
        return
    group = TpGroup(get_device().device)
    _current = group, status
    agree(scheduler, status, group)
    original(scheduler)
    group.vote()
    group.watchdog.release()
    if group.rank == 0:
        announce(status)


def _draft_survives(stage: Stage, scheduler: Scheduler) -> bool:
    try:
        stage(scheduler)
        return True
    except RankFailure as failure:
        finding = fallback.draft_failed(failure)
    group, status = current()
    fallback.to_plain(scheduler, status, group, [finding])
    fallback.free_memory()
    return False


@Around("srt.managers.scheduler.Scheduler.maybe_init_draft_worker")
@Around("srt.managers.scheduler.Scheduler.init_memory_pools")
def load_or_go_plain(original: Stage, scheduler: Scheduler) -> None:
    _draft_survives(original, scheduler)


@Around("srt.managers.scheduler.Scheduler.init_all_attention_backends")
def build_backends(original: Stage, scheduler: Scheduler) -> None:
    if not _draft_survives(original, scheduler):
        original(scheduler)  # the target's were built to verify


@Around("srt.managers.scheduler.Scheduler.init_all_cuda_graphs")
def capture_graphs(original: Stage, scheduler: Scheduler) -> None:
    while _draft_survives(original, scheduler):
        draft: Any = getattr(scheduler.draft_worker, "draft_worker", None)
        if not getattr(draft, "must_recapture", False):
            return
        # Each round leaves out what failed in the last.
        draft.drop_graphs()
        fallback.drop_target_graphs(scheduler.tp_worker.model_runner)
    # The target's graphs were captured to verify, so it starts over from its backends.
    fallback.drop_target_graphs(scheduler.tp_worker.model_runner)
    scheduler.init_all_attention_backends()
    original(scheduler)
