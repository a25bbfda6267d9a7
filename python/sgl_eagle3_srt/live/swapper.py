"""One rank's part in a swap. The HTTP process leads all ranks through it; see swap_routes.py."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.runtime_context import get_device, get_disagg, get_model
from torch import Tensor

from sgl_eagle3.check.replacement import Replacement, read_replacement
from sgl_eagle3.checkpoint.tensors import DTYPES
from sgl_eagle3.checkpoint.values import HeadIdentity
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import Finding, refusal
from sgl_eagle3.monitoring.watch import HeadRecord
from sgl_eagle3_srt.base.tp_group import gather_in_replica
from sgl_eagle3_srt.live.monitor import Monitor
from sgl_eagle3_srt.live.ranks import Actions
from sgl_eagle3_srt.weight_sync.head_updater import HeadUpdater, Snapshot

_MOST_VERDICTS = 64
_TRY_AGAIN = "see `sgl-eagle3 status URL`, and try again"


@dataclass(frozen=True)
class _Earlier:
    """The head that the swap with this ticket has replaced."""

    ticket: str
    head: HeadIdentity
    record: HeadRecord
    weights: Snapshot


class Swapper:
    def __init__(self, scheduler: Any, updater: HeadUpdater, monitor: Monitor) -> None:
        self._scheduler, self._updater, self._monitor = scheduler, updater, monitor
        self._reader = ThreadPoolExecutor(1, "sgl-eagle3-swap")
        self._staged: dict[str, Future[Replacement]] = {}  # by ticket; at most one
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
        actions.offer(self.trial)

    def stage(self, ticket: str, head: str, revision: str | None) -> None:
        """Checks and reads the head in a thread, while decoding goes on."""
        if self._unconfirmed:  # of another tokenizer worker
            raise refusal("another swap is under way", _TRY_AGAIN)
        status = self._monitor.status
        if status.plan is None or status.launch is None or status.plan.quantization:
            raise refusal(
                "the served head is quantized or has no Plan, so it cannot be replaced in place",
                "restart the server with the new head",
            )
        arguments = get_model().model_path, head, revision, status.launch, status.plan
        self._staged = {ticket: self._reader.submit(read_replacement, *arguments)}

    def poll_staging(self, ticket: str) -> dict[str, Any] | None:
        """None while it is being read."""
        if not self._reading(ticket).done():
            return None
        new = self._reading(ticket).result()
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
        monitor, new = self._monitor, self._reading(ticket).result()
        started = self._between_steps()
        before = self._updater.replace(_named_tensors(new), gather_in_replica)
        self._unconfirmed = _Earlier(ticket, monitor.head, monitor.record, before)
        return self._between_steps() - started

    def confirm(self, ticket: str) -> None:
        """Every replica has committed."""
        self._earlier, self._unconfirmed = self._unconfirmed, None
        if not self._monitor.is_on_trial:
            self._proven = self._earlier
        self._trial = ticket
        decodes = get_disagg().disaggregation_mode != "prefill"
        self._serve(self._staged.pop(ticket).result().identity, "swapped", is_on_trial=decodes)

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

    def to_json(self) -> dict[str, Any]:
        running = {self._monitor.head.id: "running"} if self._monitor.is_on_trial else {}
        return {
            "previous_head": self._earlier and self._earlier.head.to_json(),
            "trials": self._verdicts | running,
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
        self._serve(earlier.head, outcome, is_on_trial=is_unproven)
        self._monitor.record.tallies = earlier.record.tallies
        return seconds

    def _restore(self, earlier: _Earlier) -> float:
        started = self._between_steps()
        earlier.weights.restore()
        return self._between_steps() - started

    def _serve(self, head: HeadIdentity, outcome: str, is_on_trial: bool) -> None:
        monitor = self._monitor
        monitor.start_over(head, is_on_trial)
        monitor.status.withdraw("rolled-back")
        monitor.swaps[outcome] += 1
        monitor.publish()

    def _reading(self, ticket: str) -> Future[Replacement]:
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
