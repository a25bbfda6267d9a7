"""The one way from a route to the ranks: an action, which each runs between two steps."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from sglang.srt.managers.communicator import FanOutCommunicator
from sglang.srt.managers.io_struct import BaseReq, hook_custom_types
from sglang.srt.runtime_context import get_parallel

from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import Finding, Refusal, refusal
from sgl_eagle3_srt.base.reporting import logger, sendable
from sgl_eagle3_srt.base.tp_group import gather_in_replica
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import SetUp
from sgl_eagle3_srt.compat.protocols import Scheduler
from sgl_eagle3_srt.live.keys import BODY_LIMIT, MOST_BODY_BYTES, GuardedRoute, refusing

Endpoint = Callable[..., Awaitable[Any]]


class Eagle3Request(BaseReq, kw_only=True):  # type: ignore[call-arg]
    action: str
    arguments: dict[str, Any]


class Eagle3Reply(BaseReq, kw_only=True):  # type: ignore[call-arg]
    # Each holds `result`, or the `findings` of a refusal.
    outcomes: list[dict[str, Any]]


@SetUp("srt.managers.io_struct.hook_custom_types")
def register_messages() -> None:
    hook_custom_types(Eagle3Request, Eagle3Reply)


class Ranks:
    """The HTTP process's end."""

    def __init__(self, manager: Any, app: Any) -> None:
        self.manager, self._app = manager, app
        replicas = get_parallel().num_dp_ranks
        self._communicator = FanOutCommunicator(manager._dispatch_to_scheduler, replicas)
        dispatcher = type(manager._result_dispatcher)
        manager._result_dispatcher += dispatcher([(Eagle3Reply, self._communicator.handle_recv)])

    async def ask(self, action: str, **arguments: Any) -> list[Any]:
        """The results of all who answer. Raises `Refusal` if one of them refuses."""
        self.manager.auto_create_handle_loop()
        request = Eagle3Request(action=action, arguments=arguments)
        # A reply that nobody waits for any more would be taken for the next request's.
        replies = await asyncio.shield(self._communicator(request))
        outcomes = [outcome for reply in replies for outcome in reply.outcomes]
        findings = [Finding(**each) for outcome in outcomes for each in outcome.get("findings", ())]
        if findings:
            raise Refusal(*dict.fromkeys(findings))
        return [outcome["result"] for outcome in outcomes]

    def route(
        self,
        method: str,
        endpoint: Endpoint,
        most_bytes: int = MOST_BODY_BYTES,
        guard: type[GuardedRoute] = GuardedRoute,
    ) -> None:
        """At /eagle3/ and its own name."""

        @functools.wraps(endpoint)
        async def answer(**body: Any) -> Any:
            try:
                # To its end, even if the client leaves: nothing may stay half done.
                return await asyncio.shield(endpoint(**body))
            except (Refusal, UserError) as error:
                return refusing(Refusal(*_findings_of(error)), 400)

        path = f"/eagle3/{endpoint.__name__}"
        versions.guard_like_weight_updates(self._app, path, answer)
        self._app.router.add_api_route(
            path,
            answer,
            methods=[method],
            response_model=None,
            openapi_extra={BODY_LIMIT: most_bytes},
            route_class_override=guard,
        )


class Actions:
    """A scheduler's end. No action's fault ends the scheduler."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._offered: dict[str, tuple[Callable[..., Any], bool]] = {}
        dispatcher = type(scheduler._request_dispatcher)
        scheduler._request_dispatcher += dispatcher([(Eagle3Request, self._answer)])

    def offer(self, *actions: Callable[..., Any], every_rank_answers: bool = False) -> None:
        """Each under its own name. Unless all ranks answer, the first speaks for its replica."""
        self._offered |= {action.__name__: (action, every_rank_answers) for action in actions}

    def _answer(self, asked: Eagle3Request) -> Eagle3Reply:
        action, every_rank_answers = self._offered.get(asked.action, (_not_offered, False))
        try:
            outcome = {"result": action(**asked.arguments)}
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
    cause = f"rank {get_parallel().tp_rank} failed: {type(error).__name__}: {sanitized(error)}"
    return refusal(cause, "try again; --log-level debug shows the traceback").findings
