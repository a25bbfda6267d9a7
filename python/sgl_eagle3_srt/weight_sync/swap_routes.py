"""Leads all ranks through a swap, and then judges the new head's trial.

Each rank reads the head, and only when all have is it copied in. The ranks of one replica vote on
the copy at once. If another replica's fails, those that succeeded go back.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from sgl_eagle3.check.findings import Finding, Refusal, refusal
from sgl_eagle3.errors import shown
from sgl_eagle3.monitoring.trial import Score, has_passed, is_clearly_worse
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.control.routes import Control, control_of

_READING_POLL_SECONDS = 0.05
_TRIAL_POLL_SECONDS = 0.5


class SwapRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head: str = Field(min_length=1, max_length=4096)
    replaces: str | None = None  # refuse unless this is the served head's id


class SwapRoutes:
    def __init__(self, control: Control) -> None:
        self._ask = control.ask
        self._one_at_a_time = asyncio.Lock()
        self._trials: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    async def swap(self, request: SwapRequest) -> dict[str, Any]:
        """Replace the EAGLE3 head."""
        ticket = uuid.uuid4().hex
        async with self._one_at_a_time:
            try:
                new = await self._stage(ticket, request)
                pauses = await self._ask("commit", ticket=ticket)
            except Refusal as refused:
                logger.warning("sgl-eagle3: not swapping in %s\n%s", shown(request.head), refused)
                await self._ask("abort", ticket=ticket)
                raise
            await self._ask("confirm", ticket=ticket)
        logger.info("sgl-eagle3: serving head %s, from %s", new["head"]["id"], shown(request.head))
        self._trials.add(trial := asyncio.create_task(self._try_out(ticket, new["head"]["id"])))
        trial.add_done_callback(self._trials.discard)
        return {"success": True, **new, "pause_seconds": max(pauses)}

    async def rollback(self) -> dict[str, Any]:
        """Restore the EAGLE3 head that the last swap replaced."""
        async with self._one_at_a_time:
            slowest = max(await self._ask("rollback"), key=lambda rank: rank["pause_seconds"])
        logger.info("sgl-eagle3: serving head %s again", slowest["head"]["id"])
        return {"success": True, **slowest, "findings": []}

    async def _stage(self, ticket: str, request: SwapRequest) -> dict[str, Any]:
        await self._ask("stage", ticket=ticket, head=request.head, replaces=request.replaces)
        while not all(staged := await self._ask("staged", ticket=ticket)):
            await asyncio.sleep(_READING_POLL_SECONDS)
        if len({each["head"]["id"] for each in staged}) > 1:
            raise refusal(
                f"the ranks found different weights in {shown(request.head)}",
                "finish writing the head, and put the same files on every node",
            )
        first: dict[str, Any] = staged[0]
        return first

    async def _try_out(self, ticket: str, head_id: str) -> None:
        while all(replicas := await self._ask("trial", ticket=ticket)):
            new, old = (
                Score.of([tally for replica in replicas for tally in replica[which]])
                for which in ("new", "old")
            )
            is_worse = is_clearly_worse(new, old)
            if is_worse or has_passed(new):
                finding = _rolled_back(head_id, new, old).to_json() if is_worse else None
                with contextlib.suppress(Refusal):  # while the weights are released
                    async with self._one_at_a_time:
                        await self._ask("end_trial", ticket=ticket, finding=finding)
            await asyncio.sleep(_TRIAL_POLL_SECONDS)


def _rolled_back(head_id: str, new: Score, old: Score) -> Finding:
    lines = [f"head {head_id} did clearly worse, and the one before it serves again"]
    lines += [f"its first choice was right {new}"]
    lines += [f"the earlier head's was right {old}"] if old.guesses else []
    remedy = "run `sgl-eagle3 probe TARGET HEAD` on it, with prompts like your traffic's"
    return Finding("rolled-back", "warning", "\n".join(lines), remedy)


def install(original: Callable[[Any], None], manager: Any) -> None:
    original(manager)
    if control := control_of(manager):
        routes = SwapRoutes(control)
        control.route("POST", "swap", routes.swap)
        control.route("POST", "rollback", routes.rollback)
