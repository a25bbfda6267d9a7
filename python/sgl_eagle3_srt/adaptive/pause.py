"""Pauses drafting, where the governor or SGLang's own controller has a state without drafts."""

import functools
from collections.abc import Callable
from typing import Any

from sgl_eagle3.check.findings import refusal
from sgl_eagle3_srt.control.actions import offer
from sgl_eagle3_srt.monitoring.monitor import Monitor, current_monitor


class _ZeroSteps:
    """Stands in for the policy of --speculative-adaptive."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy

    def __getattr__(self, name: str) -> Any:
        return getattr(self.policy, name)

    def get_steps_for_batch(self, _batch_size: int) -> int:
        return 0

    def on_verify_complete(self, *_: object) -> None:
        pass


def _can_pause(worker: Any, monitor: Monitor) -> bool:
    controller = getattr(worker, "adaptive_controller", None)
    return monitor.status.governor or bool(controller and 0 in controller.candidate_steps)


def _set_paused(worker: Any, monitor: Monitor, is_paused: bool) -> None:
    if not _can_pause(worker, monitor):
        raise refusal(
            "this launch has no graphs for a step without drafts",
            "launch with --eagle3-governor on, or --speculative-adaptive with 0 among its steps",
        )
    controller = worker.adaptive_controller
    if controller and is_paused != monitor.status.is_paused:
        controller.params = _ZeroSteps(controller.params) if is_paused else controller.params.policy
    monitor.status.is_paused = is_paused
    monitor.counters.forget_recent()
    monitor.publish()


def offer_action(original: Callable[[Any], None], scheduler: Any) -> None:
    original(scheduler)
    if monitor := current_monitor():
        worker = scheduler.draft_worker
        offer("set_paused", functools.partial(_set_paused, worker, monitor))
        monitor.status.sections.append(lambda: {"can_pause": _can_pause(worker, monitor)})
