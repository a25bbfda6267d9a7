"""Leads all ranks through a swap, and through the new head's trial.

Each rank reads the head, and only when all have is it copied in. The ranks of one replica vote on
the copy at once. If another replica's fails, those that succeeded go back.
"""

import asyncio
import contextlib
import itertools
import json
import uuid
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import Finding, Refusal, refusal
from sgl_eagle3.monitoring.trial import Score, has_passed, is_clearly_worse
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.live.ranks import Ranks

_READING_POLL_SECONDS, _TRIAL_POLL_SECONDS = 0.05, 0.5


class SwapRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head: str = Field(min_length=1, max_length=4096)
    revision: str | None = Field(None, pattern=r"^\w[\w.+-]*(/\w[\w.+-]*)*$", max_length=256)
    replaces: str | None = Field(None, max_length=256)  # refuse unless this is the served head's id


class SwapRoutes:
    def __init__(self, ranks: Ranks) -> None:
        self._ask = ranks.ask
        self._swapping = asyncio.Lock()
        self._changing = asyncio.Lock()  # apart, so that no rollback waits for a download
        self._trials: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly

    async def swap(self, body: SwapRequest) -> dict[str, Any]:
        """Replace the EAGLE3 head."""
        ticket = uuid.uuid4().hex
        async with self._swapping, contextlib.AsyncExitStack() as held:
            try:
                new = await self._stage(ticket, body.head, body.revision)
                # A retry must not cost the way back.
                if new.pop("is_a_repeat") and body.replaces in (None, new["head"]["id"]):
                    await self._ask("discard", ticket=ticket)
                    return {"success": True, **new, "pause_seconds": 0.0}
                await held.enter_async_context(self._changing)
                if body.replaces:
                    await self._ask("require_head", head_id=body.replaces)
                pauses = await self._ask("commit", ticket=ticket)
            except Refusal as refused:
                logger.warning("sgl-eagle3: not swapping in %s\n%s", sanitized(body.head), refused)
                await self._ask("abort", ticket=ticket)
                raise
            await self._ask("confirm", ticket=ticket)
        logger.info("sgl-eagle3: serving head %s, from %s", new["head"]["id"], sanitized(body.head))
        self._trials.add(trial := asyncio.create_task(self._try_out(ticket)))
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
                f"the ranks found different weights in {sanitized(head)}",
                "finish writing the head, and put the same files on every node",
            )
        first: dict[str, Any] = staged[0]
        return first

    async def _try_out(self, ticket: str) -> None:
        """On the requests of all replicas, so that they keep the head or drop it together."""
        while all(replicas := await self._ask("trial", ticket=ticket)):
            by_head = zip(*(json.loads(replica["tallies"]) for replica in replicas), strict=True)
            new, *earlier = (Score.of([*itertools.chain(*tallies)]) for tallies in by_head)
            head_id = replicas[0]["id"]
            better = next((old for old in earlier if is_clearly_worse(new, old)), None)
            if better or has_passed(new):
                finding = _rolled_back(head_id, new, better).to_json() if better else None
                with contextlib.suppress(Refusal):  # while the weights are released
                    async with self._changing:
                        await self._ask(
                            "end_trial", ticket=ticket, head_id=head_id, finding=finding
                        )
            await asyncio.sleep(_TRIAL_POLL_SECONDS)


def _rolled_back(head_id: str, new: Score, old: Score) -> Finding:
    lines = [f"head {head_id} did clearly worse, and the earlier one serves again"]
    lines += [f"its first choice was right {new}"]
    lines += [f"an earlier head's was right {old}"] if old.guesses else []
    remedy = "run `sgl-eagle3 probe TARGET HEAD` on it; if a prefill server has it, roll that back"
    return Finding("rolled-back", "warning", "\n".join(lines), remedy)
