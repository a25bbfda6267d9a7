"""The scheduler's end: runs an action between two steps. No action's fault ends the scheduler."""

import os
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_model, get_parallel

from sgl_eagle3.check.findings import Finding, Refusal, refusal
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3_srt.base.reporting import logger, sendable
from sgl_eagle3_srt.base.status import Status, status_of
from sgl_eagle3_srt.base.tp_group import gather_in_replica
from sgl_eagle3_srt.control.messages import Eagle3Reply, Eagle3Request

_actions: dict[str, tuple[Callable[..., Any], bool]] = {}


def offer(name: str, action: Callable[..., Any], every_rank_answers: bool = False) -> None:
    """Every rank runs an action. Unless all answer, the first of each replica speaks for it."""
    _actions[name] = action, every_rank_answers


def install(original: Callable[[Any], None], scheduler: Any) -> None:
    original(scheduler)
    if status := status_of(scheduler.server_args):
        dispatcher = type(scheduler._request_dispatcher)
        scheduler._request_dispatcher += dispatcher([(Eagle3Request, _answer)])
        offer("status", lambda: status.to_json() | {"target": _target(scheduler, status)})


def _target(scheduler: Any, status: Status) -> dict[str, Any]:
    """For a client on this machine, whose working directory is another."""
    model = get_model()
    path, cache = model.model_path, model.download_dir
    return {
        "path": os.path.abspath(path) if os.path.isdir(path) else path,
        "revision": model.revision,
        "download_dir": cache and os.path.abspath(cache),
        "longest_prompt": scheduler.max_req_input_len - 1,
        "updates": status.target_updates,
        "is_on_disk": status.is_target_on_disk,
    }


def _answer(request: Eagle3Request) -> Eagle3Reply:
    action, every_rank_answers = _actions.get(request.action, (_not_offered, False))
    try:
        outcome = {"result": action(**request.arguments)}
    except Exception as error:
        outcome = {"findings": [each.to_json() for each in _findings_of(error)]}
    outcomes = gather_in_replica(outcome) if every_rank_answers else [outcome]
    return Eagle3Reply(outcomes=sendable(outcomes))


def _not_offered(**_: object) -> None:
    raise refusal(
        "this server cannot do that: it serves without an EAGLE3 head, or a tier is off",
        "`sgl-eagle3 status URL` and the start of the server's log say why",
    )


def _findings_of(error: Exception) -> tuple[Finding, ...]:
    if isinstance(error, Refusal):
        return error.findings
    if isinstance(error, UserError):
        return refusal(error.message, error.remedy).findings
    logger.debug("an action failed", exc_info=error)
    cause = f"rank {get_parallel().tp_rank} failed: {type(error).__name__}: {shown(error)}"
    return refusal(cause, "try again; --log-level debug shows the traceback").findings
