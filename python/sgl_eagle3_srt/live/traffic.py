"""--eagle3-record: hands each finished request's tokens to the thread that writes them."""

import time
from collections.abc import Callable
from typing import Any

from sgl_eagle3.check import Finding
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.traffic.recorder import Limits, Recorder
from sgl_eagle3.traffic.segments import Exchange
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.base.reporting import log_findings, logger
from sgl_eagle3_srt.base.scope import is_a_users
from sgl_eagle3_srt.base.status import Status, status_of
from sgl_eagle3_srt.compat.hooks import Around
from sgl_eagle3_srt.compat.protocols import Request

_FAULT = "record-failed"


@Around("srt.server_args.ServerArgs.check_server_args")
def check_flags(original: Callable[[Any], None], server_args: Any) -> None:
    """Before the weights load."""
    original(server_args)
    try:
        limits = limits_of(server_args)
    except UserError as error:
        flags.stop(server_args, error)
    if limits and not status_of(server_args):
        logger.warning("sgl-eagle3: --eagle3-record has no effect without an EAGLE3 head")


def limits_of(server_args: Any) -> Limits | None:
    folder = flags.folder(server_args, "record")
    mib, hours = (flags.amount(server_args, name) for name in ("record_mib", "record_hours"))
    return Limits(folder, int(mib * 2**20), hours * 3600) if folder else None


class Traffic:
    """On the first rank of each replica."""

    def __init__(self, config: Any, status: Status, limits: Limits) -> None:
        self._status = status
        target = f"{config.num_hidden_layers}x{config.hidden_size}, {config.vocab_size} tokens"
        self._recorder = Recorder(limits, target, self._report)
        status.sections.append(lambda: {"recording": self._recorder.to_json()})

    def recordable(self, requests: list[Request]) -> list[Request]:
        return [each for each in requests if not each.finished() and _is_plain_text(each)]

    def record_finished(self, requests: list[Request]) -> None:
        for request in requests:
            is_whole = request.finished() and request.finished_reason.to_json()["type"] != "abort"
            if is_whole and is_a_users(request):
                prompt, answer = request.origin_input_ids[:], request.output_ids_through_stop[:]
                self._recorder.add(Exchange(time.time(), prompt, answer))

    def _report(self, fault: OSError | None) -> None:
        self._status.withdraw(_FAULT)
        if fault:
            message = f"traffic is not being recorded; serving goes on\n{sanitized(fault)}"
            remedy = "make the folder writable, or make room on its disk; recording then resumes"
            self._status.findings.append(finding := Finding(_FAULT, "warning", message, remedy))
            log_findings([finding])


def _is_plain_text(request: Request) -> bool:
    """Whether its tokens alone give its hidden states again."""
    return (
        request.multimodal_inputs is None
        and request.input_embeds is None
        and request.positional_embed_overrides is None
        and request.lora_id is None
    )
