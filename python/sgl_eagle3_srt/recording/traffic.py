"""--eagle3-record: hands each finished request's tokens to the thread that writes them."""

import time
from collections.abc import Callable
from typing import Any

from sgl_eagle3.check import Finding
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.traffic.recorder import Limits, Recorder
from sgl_eagle3.traffic.segments import Exchange
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.base.reporting import log_findings, logger
from sgl_eagle3_srt.base.requests import is_a_users
from sgl_eagle3_srt.base.status import Status, status_of

_FAULT = "record-failed"

_recorder: Recorder | None = None  # on the first rank of each replica


def check_flags(original: Callable[[Any], None], server_args: Any) -> None:
    """Before the weights load."""
    original(server_args)
    try:
        limits = _limits(server_args)
    except UserError as error:
        flags.stop(server_args, error)
    if limits and not status_of(server_args):
        logger.warning("sgl-eagle3: --eagle3-record has no effect without an EAGLE3 head")


def is_asked_for(server_args: Any) -> bool:
    return _limits(server_args) is not None


def _limits(server_args: Any) -> Limits | None:
    folder = flags.folder(server_args, "record")
    mib, hours = (flags.amount(server_args, name) for name in ("record_mib", "record_hours"))
    return Limits(folder, int(mib * 2**20), hours * 3600) if folder else None


def start(original: Callable[[Any], None], scheduler: Any) -> None:
    global _recorder
    original(scheduler)
    status = status_of(scheduler.server_args)
    if status is None or not scheduler.metrics_collector_context.is_stats_logging_rank:
        return
    if limits := _limits(scheduler.server_args):
        config = scheduler.model_config
        target = f"{config.num_hidden_layers}x{config.hidden_size}, {config.vocab_size} tokens"
        _recorder = recorder = Recorder(limits, target, lambda fault: _report(status, fault))
        status.sections.append(lambda: {"recording": recorder.to_json()})


def _report(status: Status, fault: OSError | None) -> None:
    status.withdraw(_FAULT)
    if fault:
        message = f"traffic is not being recorded; serving goes on\n{shown(fault)}"
        remedy = "make the folder writable, or make room on its disk; recording resumes by itself"
        status.findings.append(finding := Finding(_FAULT, "warning", message, remedy))
        log_findings([finding])


def record_finished(original: Callable[..., Any], scheduler: Any, batch: Any, result: Any) -> Any:
    if _recorder is None:
        return original(scheduler, batch, result)
    # SGLang drops a request's images as it ends.
    running = [each for each in batch.reqs if not each.finished() and _is_plain_text(each)]
    returned = original(scheduler, batch, result)
    for request in running:
        is_whole = request.finished() and request.finished_reason.to_json()["type"] != "abort"
        if is_whole and is_a_users(request):
            prompt, answer = request.origin_input_ids[:], request.output_ids_through_stop[:]
            _recorder.add(Exchange(time.time(), prompt, answer))
    return returned


def _is_plain_text(request: Any) -> bool:
    """Whether its tokens alone give its hidden states again."""
    return (
        request.multimodal_inputs is None
        and request.input_embeds is None
        and request.positional_embed_overrides is None
        and request.lora_id is None
    )
