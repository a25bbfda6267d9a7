"""Puts the parts of a running server together: in each scheduler, and in the HTTP process."""

import sys
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_parallel

from sgl_eagle3.teacher.trainer import Trainer
from sgl_eagle3_srt.base.status import plan_of, status_of
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around
from sgl_eagle3_srt.compat.protocols import Batch, Request, Scheduler, StepResult
from sgl_eagle3_srt.live import identity, traffic
from sgl_eagle3_srt.live.files import FileRoutes, most_delivered_bytes
from sgl_eagle3_srt.live.hidden_states import StateCapture, TeacherRoutes
from sgl_eagle3_srt.live.keys import PrivateRoute
from sgl_eagle3_srt.live.monitor import Monitor
from sgl_eagle3_srt.live.ranks import Actions, Endpoint, Ranks
from sgl_eagle3_srt.live.swap import Swapper, SwapRoutes
from sgl_eagle3_srt.weight_sync.head_updater import head_updater_of

# A process has one scheduler. These are the parts that watch its steps.
_monitor: Monitor | None = None
_traffic: traffic.Traffic | None = None
_capture: StateCapture | None = None


@Around("srt.managers.tokenizer_control_mixin.TokenizerControlMixin.init_communicators")
def in_http_server(original: Callable[[Any], None], manager: Any) -> None:
    original(manager)
    server = sys.modules.get("sglang.srt.entrypoints.http_server")  # sglang.Engine has none
    if not (server and status_of(manager.server_args)):
        return
    ranks = Ranks(manager, server.app)

    async def status() -> dict[str, Any]:
        return {"replicas": await ranks.ask("report")}

    async def pause() -> dict[str, Any]:
        """Decode without drafts."""
        await ranks.ask("set_paused", is_paused=True)
        return {"success": True, "findings": []}

    async def resume() -> dict[str, Any]:
        """Draft again."""
        await ranks.ask("set_paused", is_paused=False)
        return {"success": True, "findings": []}

    swaps, teacher = SwapRoutes(ranks), TeacherRoutes(ranks)
    ranks.route("GET", status)
    ranks.route("POST", swaps.deliver, most_delivered_bytes(plan_of(manager.server_args)))
    endpoints: list[Endpoint] = [swaps.swap, swaps.rollback, pause, resume]
    if traffic.limits_of(manager.server_args):
        endpoints += [teacher.answer, teacher.hidden_states]
        for endpoint in (FileRoutes(ranks).files, *traffic.routes(ranks)):
            ranks.route("POST", endpoint, guard=PrivateRoute)
    elif Trainer.of_this_server():
        endpoints += [teacher.hidden_states]
    for endpoint in endpoints:
        ranks.route("POST", endpoint)


@Around("srt.managers.scheduler.Scheduler.init_request_dispatcher")
def in_scheduler(original: Callable[[Scheduler], None], scheduler: Scheduler) -> None:
    global _monitor, _traffic, _capture
    original(scheduler)
    if (status := status_of(scheduler.server_args)) is None:
        return

    def report() -> dict[str, Any]:
        return status.to_json() | {"target": identity.describe_target(scheduler, status)}

    actions, _monitor = Actions(scheduler), Monitor(scheduler, status)
    actions.offer(report, _monitor.set_paused)
    identity.add_to(status)
    if updater := head_updater_of(scheduler.draft_worker):
        updater.on_update = _monitor.forget_head
        Swapper(scheduler, updater, _monitor).offer_to(actions)
    # Even on a node that was not told to record: all ranks must take the same from their caches.
    _capture = StateCapture(scheduler, status)
    actions.offer(_capture.capture_states, _capture.collect_states)
    limits = traffic.limits_of(scheduler.server_args)
    if limits and _monitor.speaks and get_parallel().pp_rank == 0:  # each stage sees every request
        _traffic = traffic.Traffic(scheduler.model_config, status, limits)
        actions.offer(_traffic.start_reading, _traffic.finish_reading)
    _monitor.publish()


@Around("srt.managers.scheduler.Scheduler.run_batch", "batch")
def run_batch(
    original: Callable[..., Any], scheduler: Scheduler, batch: Batch, *a: Any, **kw: Any
) -> Any:
    if not (_capture and batch.forward_mode.is_extend()):
        return original(scheduler, batch, *a, **kw)
    with _capture.prefilling(batch):
        return original(scheduler, batch, *a, **kw)


@Around(f"{versions.REQUEST}._compute_max_prefix_len", "input_len")
def limit_prefix(original: Callable[..., int], request: Request, input_len: int) -> int:
    usual = original(request, input_len)
    return _capture.longest_cached_prefix(request, usual) if _capture else usual


@Around("srt.managers.scheduler.Scheduler.process_batch_result", "batch result")
def process_result(
    original: Callable[..., Any], scheduler: Scheduler, batch: Batch, result: StepResult
) -> Any:
    """Processing ends requests and drops their images, so each part looks at them first."""
    if _monitor is None or not batch.reqs:
        return original(scheduler, batch, result)
    requests = list(batch.reqs)
    is_counted = _monitor.counted(requests)
    recordable = _traffic.recordable(requests) if _traffic else []
    returned = original(scheduler, batch, result)
    is_decode = batch.forward_mode.is_decode()
    _monitor.count(requests, is_counted, result if is_decode else None, scheduler.waiting_queue)
    if _traffic:
        _traffic.record_finished(recordable)
    return returned
