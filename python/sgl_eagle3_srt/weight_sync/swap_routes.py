"""Leads all ranks through a swap.

Each rank reads the head, and only when all have is it copied in. The ranks of one replica vote on
the copy at once. If another replica's fails, those that succeeded go back.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from sgl_eagle3.check.findings import Refusal, refusal
from sgl_eagle3.errors import shown
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.control.routes import Control, control_of
from sgl_eagle3_srt.weight_sync.trial import try_out

_READING_POLL_SECONDS = 0.05


class SwapRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head: str = Field(min_length=1, max_length=4096)
    revision: str | None = Field(None, pattern=r"^\w[\w.+-]*(/\w[\w.+-]*)*$", max_length=256)
    replaces: str | None = Field(None, max_length=256)  # refuse unless this is the served head's id


class SwapRoutes:
    def __init__(self, control: Control) -> None:
        self._ask = control.ask
        self._swapping = asyncio.Lock()
        self._changing = asyncio.Lock()  # apart, so that no rollback waits for a download
        self._trials: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    async def swap(self, request: SwapRequest) -> dict[str, Any]:
        """Replace the EAGLE3 head."""
        ticket = uuid.uuid4().hex
        async with self._swapping, contextlib.AsyncExitStack() as held:
            try:
                new = await self._stage(ticket, request.head, request.revision)
                # A retry must not cost the way back.
                if new.pop("is_a_repeat") and request.replaces in (None, new["head"]["id"]):
                    await self._ask("discard", ticket=ticket)
                    return {"success": True, **new, "pause_seconds": 0.0}
                await held.enter_async_context(self._changing)
                if request.replaces:
                    await self._ask("require_head", head_id=request.replaces)
                pauses = await self._ask("commit", ticket=ticket)
            except Refusal as refused:
                logger.warning("sgl-eagle3: not swapping in %s\n%s", shown(request.head), refused)
                await self._ask("abort", ticket=ticket)
                raise
            await self._ask("confirm", ticket=ticket)
        logger.info("sgl-eagle3: serving head %s, from %s", new["head"]["id"], shown(request.head))
        self._trials.add(trial := asyncio.create_task(try_out(self._ask, ticket, self._changing)))
        trial.add_done_callback(self._trials.discard)
        return {"success": True, **new, "pause_seconds": max(pauses)}

    async def rollback(self) -> dict[str, Any]:
        """Restore the EAGLE3 head that the last swap replaced."""
        async with self._changing:
            slowest = max(await self._ask("rollback"), key=lambda rank: rank["pause_seconds"])
        logger.info("sgl-eagle3: serving head %s again", slowest["head"]["id"])
        return {"success": True, **slowest, "findings": []}

    async def _stage(self, ticket: str, head: str, revision: str | None) -> dict[str, Any]:
        await self._ask("stage", ticket=ticket, head=head, revision=revision)
        while not all(staged := await self._ask("poll_staging", ticket=ticket)):
            await asyncio.sleep(_READING_POLL_SECONDS)
        if len({each["head"]["id"] for each in staged}) > 1:
            raise refusal(
                f"the ranks found different weights in {shown(head)}",
                "finish writing the head, and put the same files on every node",
            )
        first: dict[str, Any] = staged[0]
        return first


def install(original: Callable[[Any], None], manager: Any) -> None:
    original(manager)
    if control := control_of(manager):
        routes = SwapRoutes(control)
        control.route("POST", "swap", routes.swap)
        control.route("POST", "rollback", routes.rollback)
