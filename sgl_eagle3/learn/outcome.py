"""What a round of `learn` reports, and what it writes into a new head's provenance."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from sgl_eagle3.checkpoint.dialects import is_blank
from sgl_eagle3.checkpoint.values import HeadIdentity
from sgl_eagle3.errors import sanitized
from sgl_eagle3.model.acceptance import Comparison
from sgl_eagle3.monitoring.progress import progress_of
from sgl_eagle3.servers.rollout import Rollout


@dataclass(frozen=True)
class Outcome:
    result: Literal["swapped", "would-swap", "kept", "too-little-data", "too-little-time"]
    head: HeadIdentity  # that serves now
    prompts: int  # different ones in the recording
    more_prompts: int | None = None  # that are needed
    minutes: int | None = None  # that are needed
    traffic: Comparison | None = None
    general: Comparison | None = None
    folder: Path | None = None  # of the new head
    rollout: Rollout | None = None

    @property
    def is_declined(self) -> bool:
        return self.traffic is None

    def to_json(self) -> dict[str, Any]:
        return {
            "success": not self.is_declined,
            "result": self.result,
            "head": self.head.to_json(),
            "prompts": self.prompts,
            "more_prompts": self.more_prompts,
            "minutes": self.minutes,
            "traffic": self.traffic and self.traffic.to_json(),
            "general": self.general and self.general.to_json(),
            "folder": self.folder and str(self.folder),
            "trial": self.rollout and self.rollout.trial,
            **(self.rollout.to_json() if self.rollout else {}),
        }

    def render(self) -> str:
        if self.result == "too-little-data":
            return (
                f"Too little data: {self.prompts:,} usable requests with different prompts. "
                f"About {self.more_prompts:,} more are needed, from different chats."
            )
        if self.result == "too-little-time":
            return (
                "Too little time to read and learn enough answers. "
                f"Give --minutes {self.minutes:,} or more, a faster --device, or a quieter hour."
            )
        unmeasured = "not measured, for want of time or of a chat template"
        lines = [
            f"held-out traffic  {self.traffic}",
            f"general prompts   {self.general or unmeasured}",
        ]
        if self.result == "swapped":
            lines += [f"Swapped in head {self.head.id}, which is in {sanitized(self.folder)}."]
            lines += [
                "It has passed its trial."
                if self.rollout and self.rollout.trial == "passed"
                else "It is on trial, so the link `current` still names the earlier head. `learn "
                "--watch` moves it after the trial; until then, restart from the new head's folder."
            ]
        elif self.rollout:
            lines += [f"The new head was rolled back, so head {self.head.id} serves on."]
        elif self.folder:
            lines += [f"That is a clear gain. The new head is in {sanitized(self.folder)}."]
            lines += [f"This was a dry run, so head {self.head.id} serves on."]
        else:
            lines += [f"That is no clear gain, so head {self.head.id} serves on."]
        if self.more_prompts:
            lines += [f"About {self.more_prompts:,} more requests would settle it."]
        return "\n".join(lines + (self.rollout.lines() if self.rollout else []))


class Lineage:
    """What the served head has learned so far, by its provenance, which may hold anything."""

    def __init__(self, parent: HeadIdentity) -> None:
        self._parent, known = parent, parent.provenance or {}
        self.is_blank = is_blank(known)
        self.is_from_blank = self.is_blank or known.get("from_blank") is True
        self._requests, self._history, self._learned_until = 0, [], ""
        match known, progress_of(known):
            case {"history": list(history), "data": {"to": str(until)}}, {"requests": int(count)}:
                self._requests, self._history, self._learned_until = count, history, until

    def requests_with(self, times: list[float]) -> int:
        """That the line will have learned, once it has those that ended at these times."""
        new = sum(_date(each) > self._learned_until for each in times)
        return max(len(times), self._requests + new)

    def provenance(self, outcome: Outcome, times: list[float], tokens: int) -> dict[str, Any]:
        """Of the next head, which has learned that many answer tokens."""
        report = outcome.to_json()
        point = {"requests": self.requests_with(times), "accept_length": report["traffic"]["new"]}
        return {
            "version": "1",
            "parent": self._parent.id,
            "parent_path": self._parent.path,
            "date": _date(time.time()),
            "data": {
                "requests": len(times),
                "answer_tokens": tokens,
                "from": _date(min(times)),
                "to": _date(max(times)),
            },
            "score": {"traffic": report["traffic"], "general": report["general"]},
            "history": [*self._history, point],
            "from_blank": self.is_from_blank,
        }


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
