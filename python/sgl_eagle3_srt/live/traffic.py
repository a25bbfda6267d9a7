"""--eagle3-record: hands finished requests to the thread that keeps them, and gives them out."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fastapi import Response
from pydantic import BaseModel, Field
from sglang.srt.arg_groups.model_override_base import resolving_view

from sgl_eagle3.check import Finding
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import refusal
from sgl_eagle3.traffic.recorder import Limits, Recorder
from sgl_eagle3.traffic.segments import Exchange, target_label
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.base.reporting import log_findings, logger
from sgl_eagle3_srt.base.scope import is_a_users, new_request_id
from sgl_eagle3_srt.base.status import Status, attach, status_of
from sgl_eagle3_srt.compat.hooks import Around, Resolution
from sgl_eagle3_srt.compat.protocols import Request
from sgl_eagle3_srt.live.ranks import Endpoint, Ranks

_FAULT = "record-failed"
# SGLang's router drops unknown fields of a body, and unknown headers that do not begin like this.
_OPT_OUT = "x-request-id-no-record"
_NO_HEAD = Finding(
    "records-only",
    "warning",
    "this server records its traffic, and was launched without a head",
    "train one on a recording's folder with `sgl-eagle3 train TARGET --prompts DIR`, or launch "
    "with a blank one from `sgl-eagle3 init`",
)
_POLL_SECONDS, _READ_SECONDS = 0.005, 30


@Resolution("srt.arg_groups.serving_hook.handle_missing_default_values")
def record_without_a_head(server_args: Any, step: Callable[[Any], None]) -> None:
    """Such a server then runs as one that has fallen back."""
    step(server_args)
    is_plain = not (status_of(server_args) or resolving_view(server_args).speculative_algorithm)
    if is_plain and flags.given(server_args, "record"):
        attach(server_args, Status(None, [_NO_HEAD], stops_on_fault=False, plain=True))


@Around("srt.server_args.ServerArgs.check_server_args")
def check_flags(original: Callable[[Any], None], server_args: Any) -> None:
    """Before the weights load."""
    original(server_args)
    try:
        limits = limits_of(server_args)
    except UserError as error:
        flags.stop(server_args, error)
    if limits and not status_of(server_args):
        logger.warning("sgl-eagle3: --eagle3-record has no effect with this kind of speculation")


@Around("srt.managers.tokenizer_manager.TokenizerManager.generate_request", "obj request")
def pass_the_opt_out_on(
    original: Callable[..., Any], manager: Any, obj: Any, request: Any = None, **kw: Any
) -> Any:
    """The ranks see no headers."""
    if _OPT_OUT in getattr(request, "headers", ()):
        given = obj.sampling_params or {}
        obj.sampling_params = [*map(_marked, given)] if isinstance(given, list) else _marked(given)
    return original(manager, obj, request, **kw)


def limits_of(server_args: Any) -> Limits | None:
    mib, hours = (flags.amount(server_args, name) for name in ("record_mib", "record_hours"))
    if not (place := flags.given(server_args, "record")):
        return None
    folder = None if place == "memory" else Path(os.path.expanduser(place)).absolute()
    return Limits(folder, int(mib * 2**20), hours * 3600)


class Page(BaseModel):
    segment: str = Field(max_length=100)
    end: int = Field(ge=0, lt=1 << 40)


def routes(ranks: Ranks) -> list[Endpoint]:
    """Every replica reads for itself, since its memory or its node's disk is its own."""

    async def read(**page: Any) -> list[Any]:
        ticket = new_request_id()
        await ranks.ask("start_reading", ticket=ticket, page=page)
        replies = []
        while True:
            replies += (latest := await ranks.ask("finish_reading", ticket=ticket))
            if not any(reply.get("is_pending") for reply in latest):
                break
            await asyncio.sleep(_POLL_SECONDS)
        if fault := next((reply["fault"] for reply in replies if "fault" in reply), None):
            raise refusal(f"the recording cannot be read: {fault}", "mend its folder")
        return [reply["result"] for reply in replies if "result" in reply]

    async def traffic() -> dict[str, Any]:
        """The recording's segments. Replicas that share a folder list the same ones."""
        by_name = {segment[0]: segment for listed in await read() for segment in listed}
        return {"success": True, "segments": list(by_name.values())}

    async def traffic_page(page: Page) -> Response:
        """The bytes of a segment that stand just before `end`, or none if it is gone."""
        return Response(max(await read(name=page.segment, end=page.end), key=len))

    return [traffic, traffic_page]


class Traffic:
    """On the first rank of each replica."""

    def __init__(self, config: Any, status: Status, limits: Limits) -> None:
        self._status = status
        target = target_label(config.num_hidden_layers, config.hidden_size, config.vocab_size)
        self._recorder = Recorder(limits, target, self._report)
        status.sections.append(lambda: {"recording": self._recorder.to_json()})
        self._reading_thread = ThreadPoolExecutor(1, "sgl-eagle3-read")  # no step waits for a disk
        self._readings: dict[str, tuple[Future[Any], float]] = {}

    def start_reading(self, ticket: str, page: dict[str, Any]) -> None:
        """That page, or else the list of segments."""
        reader = self._recorder.reader
        task = self._reading_thread.submit(
            lambda: reader.page(**page) if page else reader.segments()
        )
        self._readings[ticket] = task, time.monotonic() + _READ_SECONDS

    def finish_reading(self, ticket: str) -> dict[str, Any]:
        """Empty once it has answered, since the question is repeated until all replicas have."""
        if ticket not in self._readings:
            return {}
        task, deadline = self._readings[ticket]
        if not task.done() and time.monotonic() < deadline:
            return {"is_pending": True}
        del self._readings[ticket]
        try:
            return {"result": task.result(timeout=0)}
        except (OSError, UserError) as error:  # a timeout is an OSError
            task.cancel()
            return {"fault": sanitized(error) or "its disk does not answer"}

    def recordable(self, requests: list[Request]) -> list[Request]:
        running = (each for each in requests if not each.finished() and _is_plain_text(each))
        return [each for each in running if not _is_marked(each.sampling_params.custom_params)]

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


def _marked(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {"custom_params": (settings.get("custom_params") or {}) | {_OPT_OUT: True}}


def _is_marked(custom_params: object) -> bool:
    return isinstance(custom_params, dict) and _OPT_OUT in custom_params


def _is_plain_text(request: Request) -> bool:
    """Whether its tokens alone give its hidden states again."""
    return (
        request.multimodal_inputs is None
        and request.input_embeds is None
        and request.positional_embed_overrides is None
        and request.lora_id is None
    )
