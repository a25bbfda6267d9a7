"""A swap of the head: the routes that lead all ranks through it and its trial, and a rank's part.

Each rank reads the head, and only when all have is it copied in. The ranks of one replica vote on
the copy at once. If another replica's fails, those that succeeded go back.
"""

import asyncio
import contextlib
import itertools
import json
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from fastapi import Query, Request
from pydantic import BaseModel, ConfigDict, Field
from sglang.srt.runtime_context import get_device, get_disagg, get_model, get_parallel
from torch import Tensor

from sgl_eagle3.check.replacement import Replacement, is_replaceable, read_replacement
from sgl_eagle3.checkpoint.source import Files
from sgl_eagle3.checkpoint.tensors import DTYPES
from sgl_eagle3.checkpoint.values import HeadIdentity
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import Finding, Refusal, refusal
from sgl_eagle3.monitoring.trial import Score, has_passed, is_clearly_worse
from sgl_eagle3.monitoring.watch import HeadRecord
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.compat.protocols import Scheduler
from sgl_eagle3_srt.live.files import DELIVERED, Paths, held, received
from sgl_eagle3_srt.live.monitor import Monitor
from sgl_eagle3_srt.live.ranks import Actions, Ranks
from sgl_eagle3_srt.weight_sync import prefix_cache
from sgl_eagle3_srt.weight_sync.head_updater import HeadUpdater, Snapshot

_READING_POLL_SECONDS, _TRIAL_POLL_SECONDS = 0.05, 0.5
_MOST_VERDICTS = 64
_TRY_AGAIN = "see `sgl-eagle3 status URL`, and try again"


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
        return await self._swap(body)

    async def deliver(
        self, request: Request, replaces: str = Query("", max_length=256)
    ) -> dict[str, Any]:
        """Replace the EAGLE3 head with the files of a multipart form."""
        if get_parallel().nnodes > 1:
            raise refusal(
                "a head cannot be delivered to a server on several nodes",
                "put it in a folder that every node sees, and name that to `sgl-eagle3 swap`",
            )
        async with received(request) as paths:
            return await self._swap(SwapRequest(head=DELIVERED, replaces=replaces or None), paths)

    async def _swap(self, body: SwapRequest, paths: Paths | None = None) -> dict[str, Any]:
        ticket = uuid.uuid4().hex
        async with self._swapping, contextlib.AsyncExitStack() as locks:
            try:
                new = await self._stage(ticket, body, paths)
                # A retry must not cost the way back.
                if new.pop("is_a_repeat") and body.replaces in (None, new["head"]["id"]):
                    await self._ask("discard", ticket=ticket)
                    return {"success": True, **new, "pause_seconds": 0.0}
                await locks.enter_async_context(self._changing)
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

    async def _stage(self, ticket: str, body: SwapRequest, paths: Paths | None) -> dict[str, Any]:
        await self._ask("stage", ticket=ticket, head=body.head, revision=body.revision, paths=paths)
        while not all(staged := await self._ask("poll_staging", ticket=ticket)):
            await asyncio.sleep(_READING_POLL_SECONDS)
        if len({each["head"]["id"] for each in staged}) > 1:
            raise refusal(
                f"the ranks found different weights in {sanitized(body.head)}",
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


@dataclass(frozen=True)
class _Earlier:
    """The head that the swap with this ticket has replaced."""

    ticket: str
    head: HeadIdentity
    record: HeadRecord
    weights: Snapshot
    delivered: Files | None


class _Staged(NamedTuple):
    new: Replacement
    delivered: Files | None


class Swapper:
    def __init__(self, scheduler: Scheduler, updater: HeadUpdater, monitor: Monitor) -> None:
        self._scheduler, self._updater, self._monitor = scheduler, updater, monitor
        self._reader = ThreadPoolExecutor(1, "sgl-eagle3-swap")
        self._staged: dict[str, Future[_Staged]] = {}  # by ticket; at most one
        self._delivered: Files | None = None  # of the served head
        self._unconfirmed: _Earlier | None = None
        self._earlier: _Earlier | None = None
        # During a trial, the last head that was not on one: after swaps in a row, an older one.
        self._proven: _Earlier | None = None
        self._trial = ""  # its ticket
        self._verdicts: dict[str | None, str] = {}  # by head id, the latest last
        monitor.status.sections.append(self.to_json)

    def offer_to(self, actions: Actions) -> None:
        reading = self.stage, self.poll_staging, self.discard, self.require_head
        changing = self.commit, self.confirm, self.abort, self.end_trial, self.rollback
        actions.offer(*reading, *changing, every_rank_answers=True)
        actions.offer(self.trial, self.locate_head)

    def stage(self, ticket: str, head: str, revision: str | None, paths: Paths | None) -> None:
        """Checks and reads the head in a thread, while decoding goes on."""
        if self._unconfirmed:  # of another tokenizer worker
            raise refusal("another swap is under way", _TRY_AGAIN)
        status = self._monitor.status
        if status.plan is None or status.launch is None or not is_replaceable(status.plan):
            raise refusal(
                "the served head cannot be replaced in place\n"
                "it has no Plan, or is quantized otherwise than to FP8 from a plain Llama head",
                "restart the server with the new head",
            )
        files = None if paths is None else Files(head, paths)
        arguments = get_model().model_path, files or head, revision, status.launch, status.plan

        def read() -> _Staged:
            return _Staged(read_replacement(*arguments), files and held(files, self._reader))

        self._staged = {ticket: self._reader.submit(read)}

    def poll_staging(self, ticket: str) -> dict[str, Any] | None:
        """None while it is being read."""
        if not self._reading(ticket).done():
            return None
        new = self._reading(ticket).result().new
        return {
            "head": new.identity.to_json(),
            "findings": [each.to_json() for each in new.findings],
            "is_a_repeat": new.identity == self._monitor.head and self._earlier is not None,
        }

    def discard(self, ticket: str) -> None:
        self._staged.pop(ticket, None)

    def require_head(self, head_id: str) -> None:
        if head_id != self._monitor.head.id:
            raise refusal(f"the served head is no longer {sanitized(head_id)}", _TRY_AGAIN)

    def commit(self, ticket: str) -> float:
        """Returns for how many seconds decoding stood still. All ranks refuse alike, or vote."""
        monitor, new = self._monitor, self._reading(ticket).result().new
        started = self._between_steps()
        before = self._updater.replace(_named_tensors(new))
        self._unconfirmed = _Earlier(ticket, monitor.head, monitor.record, before, self._delivered)
        return self._between_steps() - started

    def confirm(self, ticket: str) -> None:
        """Every replica has committed."""
        self._earlier, self._unconfirmed = self._unconfirmed, None
        if not self._monitor.is_on_trial:
            self._proven = self._earlier
        self._trial = ticket
        decodes = get_disagg().disaggregation_mode != "prefill"
        new, self._delivered = self._staged.pop(ticket).result()
        self._serve(new.identity, "swapped", is_on_trial=decodes)

    def abort(self, ticket: str) -> None:
        self.discard(ticket)
        if self._unconfirmed and self._unconfirmed.ticket == ticket:
            self._restore(self._unconfirmed)
            self._unconfirmed = None
        self._monitor.swaps["refused"] += 1
        self._monitor.publish()

    def trial(self, ticket: str) -> dict[str, Any] | None:
        """None once that swap's trial is over."""
        if not (self._is_on_trial(ticket) and self._earlier and self._proven):
            return None
        records = self._monitor.record, self._earlier.record, self._proven.record
        # As text: decoding waits while a reply is made sendable, item by item.
        tallies = json.dumps([[*record.tallies.values()] for record in records])
        return {"id": self._monitor.head.id, "tallies": tallies}

    def end_trial(self, ticket: str, head_id: str, finding: dict[str, Any] | None) -> None:
        """With a finding, the head has failed it."""
        if self._is_on_trial(ticket) and self._earlier and head_id == self._monitor.head.id:
            if finding:
                self._go_back(self._earlier, "rolled_back")
                self._monitor.report(Finding(**finding))
            else:
                self._monitor.is_on_trial, self._proven = False, None
            self._note_verdict(head_id, "rolled_back" if finding else "passed")
            self._monitor.publish()

    def rollback(self) -> dict[str, Any]:
        if self._earlier is None or self._unconfirmed:
            raise refusal(
                "there is no earlier head to go back to\nthe server keeps one until it is restored",
                "name the head that you want: `sgl-eagle3 swap URL HEAD`",
            )
        withdrawn = self._monitor.head.id
        seconds = self._go_back(self._earlier, "restored")
        self._note_verdict(withdrawn, "withdrawn")
        return {"head": self._monitor.head.to_json(), "pause_seconds": seconds}

    def locate_head(self) -> dict[str, Any]:
        if not (head := self._monitor.head).id:
            raise refusal(
                "no files are known to hold the served head, which may have been sent as tensors",
                "save it, and serve it with `sgl-eagle3 swap URL HEAD`",
            )
        delivered = self._delivered and self._delivered.paths
        return {"id": head.id, "path": head.path, "delivered": delivered}

    def to_json(self) -> dict[str, Any]:
        can_swap = is_replaceable(self._monitor.status.plan)
        running = {self._monitor.head.id: "running"} if self._monitor.is_on_trial else {}
        return {
            "previous_head": self._earlier and self._earlier.head.to_json(),
            "trials": self._verdicts | running,
            "can_swap": can_swap,
            "takes_deliveries": can_swap and get_parallel().nnodes == 1,
        }

    def _note_verdict(self, head_id: str | None, verdict: str) -> None:
        if head_id:
            others = [each for each in self._verdicts.items() if each[0] != head_id]
            self._verdicts = dict([*others, (head_id, verdict)][-_MOST_VERDICTS:])

    def _is_on_trial(self, ticket: str) -> bool:
        return self._monitor.is_on_trial and ticket == self._trial

    def _go_back(self, earlier: _Earlier, outcome: str) -> float:
        seconds = self._restore(earlier)
        is_unproven = self._monitor.is_on_trial and earlier is not self._proven
        self._earlier = self._proven = self._proven if is_unproven else None
        self._delivered = earlier.delivered
        self._serve(earlier.head, outcome, is_on_trial=is_unproven)
        self._monitor.record.tallies = earlier.record.tallies
        return seconds

    def _restore(self, earlier: _Earlier) -> float:
        started = self._between_steps()
        earlier.weights.restore()
        return self._between_steps() - started

    def _serve(self, head: HeadIdentity, outcome: str, is_on_trial: bool) -> None:
        monitor = self._monitor
        prefix_cache.change_head(monitor.head, head)
        monitor.start_over(head, is_on_trial)
        monitor.status.withdraw("rolled-back")
        monitor.swaps[outcome] += 1
        monitor.publish()

    def _reading(self, ticket: str) -> Future[_Staged]:
        if ticket not in self._staged:
            raise refusal("a later swap has taken this one's place", _TRY_AGAIN)
        return self._staged[ticket]

    def _between_steps(self) -> float:
        """The time, once the device is idle: the overlap scheduler has a step under way."""
        if "weights" in self._scheduler.weight_updater.offload_tags:
            raise refusal("the weights' memory is released", "call /resume_memory_occupation first")
        torch.get_device_module(get_device().device).synchronize()
        return time.perf_counter()


def _named_tensors(new: Replacement) -> Iterator[tuple[str, Tensor]]:
    for name, (stored, data) in new.tensors.items():
        dtype = getattr(torch, DTYPES[stored.dtype][0])
        yield name, torch.frombuffer(data, dtype=dtype).view(stored.shape)
    offsets = [token - draft_id for draft_id, token in enumerate(new.target_ids)]
    yield "d2t", torch.tensor(offsets, device="cpu")
