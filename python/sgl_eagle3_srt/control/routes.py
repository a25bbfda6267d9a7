"""The HTTP process's end: our routes, and their guard."""

import asyncio
import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from sglang.srt.managers.communicator import FanOutCommunicator
from sglang.srt.runtime_context import get_parallel

from sgl_eagle3.check.findings import Finding, Refusal
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.control.keys import GuardedRoute, refusing
from sgl_eagle3_srt.control.messages import Eagle3Reply, Eagle3Request

Endpoint = Callable[..., Awaitable[Any]]


class Control:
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

    def route(self, method: str, name: str, endpoint: Endpoint) -> None:
        @functools.wraps(endpoint)
        async def answer(**body: Any) -> Any:
            try:
                # To its end, even if the client leaves: nothing may stay half done.
                return await asyncio.shield(endpoint(**body))
            except Refusal as refused:
                return refusing(refused, 400)

        path = f"/eagle3/{name}"
        versions.guard_like_weight_updates(self._app, path, answer)
        self._app.router.add_api_route(
            path, answer, methods=[method], response_model=None, route_class_override=GuardedRoute
        )


def control_of(manager: Any) -> Control | None:
    return getattr(manager, "_eagle3_control", None)


def install(original: Callable[[Any], None], manager: Any) -> None:
    original(manager)
    server = sys.modules.get("sglang.srt.entrypoints.http_server")  # sglang.Engine has none
    if server and status_of(manager.server_args):
        control = manager._eagle3_control = Control(manager, server.app)

        async def status() -> dict[str, Any]:
            return {"replicas": await control.ask("status")}

        control.route("GET", "status", status)
