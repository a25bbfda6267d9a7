"""Reads the traffic's states, fine-tunes, judges and swaps. Only the swap changes the server."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import torch

from sgl_eagle3.checkpoint.head import read_head
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.values import HeadIdentity
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import Refusal, refusal
from sgl_eagle3.learn.heads import REJECTED, HeadFolder, Report, look_and_prune, open_head_folder
from sgl_eagle3.learn.served import Deployment, ServedTeacher, size_of
from sgl_eagle3.learn.texts import (
    FEWEST_PROMPTS,
    TrafficSplit,
    general_texts,
    recorded_texts,
    refresh_vocabulary,
)
from sgl_eagle3.model import acceptance
from sgl_eagle3.model.acceptance import FEWEST_CHATS, Comparison
from sgl_eagle3.model.drafter import Drafter, TargetWeights, load_drafter
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import Sample, answer_tokens
from sgl_eagle3.servers.connection import AdminClient, Overloaded, Unreachable
from sgl_eagle3.train.fit import Learner, Progress, fit
from sgl_eagle3.train.settings import Recipe
from sgl_eagle3.train.student import Student, channel_sizes
from sgl_eagle3.train.timetable import Say

_MOST_HELD_OUT = 256
# Shares of the time, and of the disk, at which reading ends.
_HELD_OUT_SHARE, _READING_SHARE = 0.15, 0.5
_FITTING_SHARE = 0.95
_POLL_SECONDS = 2
_IDLE_SECONDS = 5  # without a request, after which a trial is not waited for
_NEW_SHARE = 0.25  # of the recording; less would teach little


@dataclass(frozen=True)
class Outcome:
    result: Literal["swapped", "kept", "too-little-data"]
    head: HeadIdentity  # that serves now
    prompts: int  # different ones in the recording
    more_prompts: int | None = None  # that are needed
    traffic: Comparison | None = None
    general: Comparison | None = None
    trial: str | None = None  # of the new head, as the server last reported it

    def to_json(self) -> dict[str, Any]:
        return {
            "success": self.result != "too-little-data",
            "result": self.result,
            "head": self.head.to_json(),
            "prompts": self.prompts,
            "more_prompts": self.more_prompts,
            "traffic": self.traffic and self.traffic.to_json(),
            "general": self.general and self.general.to_json(),
            "trial": self.trial,
        }

    def render(self) -> str:
        if self.result == "too-little-data":
            return (
                f"Too little data: {self.prompts:,} usable requests with different prompts. "
                f"About {self.more_prompts:,} more are needed, from different chats."
            )
        lines = [
            f"held-out traffic  {self.traffic}",
            f"general prompts   {self.general or 'not measured: the target has no chat template'}",
        ]
        if self.result == "swapped":
            lines += [f"Swapped in head {self.head.id}, which is in {sanitized(self.head.path)}."]
            lines += [
                "It has passed its trial."
                if self.trial == "passed"
                else "The link `current` stays as it is until `learn` sees it pass its trial. "
                "To restart with it before that, launch with its own folder."
            ]
        elif self.trial:
            lines += [f"The new head was rolled back, so head {self.head.id} serves on."]
        else:
            lines += [f"That is no clear gain, so head {self.head.id} serves on."]
        if self.more_prompts:
            lines += [f"About {self.more_prompts:,} more requests would settle it."]
        return "\n".join(lines)


@dataclass(frozen=True)
class Settings:
    """What the user asked for. cli/learn.py explains each field."""

    out: Path
    seconds: float  # of one round
    device: str
    disk_bytes: int


def learn_rounds(
    server: AdminClient, settings: Settings, say: Say, watch: bool
) -> Iterator[Outcome]:
    """One, or under --watch another whenever enough new traffic has come."""
    _require_device(settings.device)
    torch.set_flush_denormal(True)  # tiny probabilities otherwise slow a CPU down many times
    with open_head_folder(settings.out) as heads:
        while True:
            seen, wanted = _written(server, heads), FEWEST_PROMPTS
            try:
                yield (outcome := _Run(server, settings, heads, say).run())
                wanted = outcome.more_prompts or max(wanted, int(_NEW_SHARE * outcome.prompts))
                wanted = min(wanted, max(FEWEST_PROMPTS, outcome.prompts))
            except (Refusal, Unreachable, Overloaded) as error:  # a restart, a swap, an update
                if not watch:
                    raise
                say(f"this round is lost:\n{error}")
            if not watch:
                return
            say(f"waiting for {wanted:,} more requests")
            _wait_for_traffic(server, heads, seen, wanted)


class _Run:
    def __init__(
        self, server: AdminClient, settings: Settings, heads: HeadFolder, say: Say
    ) -> None:
        self._server, self._settings, self._heads, self._say = server, settings, heads, say
        self._started, self._device = time.monotonic(), torch.device(settings.device)
        replicas = _look(server, heads)
        heads.remember_recording(replicas[0])
        self._served = Deployment.of(replicas[0])

    def run(self) -> Outcome:
        served = self._served
        texts = recorded_texts(served)
        if texts.left_out:
            self._say(f"left out {texts.left_out:,} requests: too long, or with hardly an answer")
        if texts.missing_prompts:
            return Outcome("too-little-data", served.head, texts.prompts, texts.missing_prompts)

        self._say(f"reading hidden states from the server, for {len(texts.times):,} requests")
        training, held_out, general = self._read(texts)
        target = TargetWeights.load(served.target)
        drafter = load_drafter(served.plan, read_head(Folder(served.head_folder)), target)
        judging = time.monotonic()
        before = [self._rounds(drafter, each) for each in (held_out, general)]
        self._fit(drafter, target, training, leaving=time.monotonic() - judging)
        after = [self._rounds(drafter, each) for each in (held_out, general)]
        traffic = Comparison.of(before[0], after[0], texts.chats_of(held_out))
        on_general = Comparison.of(before[1], after[1], range(len(general))) if general else None

        outcome = Outcome("kept", served.head, texts.prompts, None, traffic, on_general)
        if not traffic.is_a_clear_gain:
            more = traffic.more_data_needed
            return replace(outcome, more_prompts=math.ceil(more * texts.prompts) if more else None)
        head = self._swap(drafter, _provenance(outcome, training, texts.times))
        report = self._await_trial(head)
        outcome = replace(outcome, trial=report.get("trials", {}).get(head.id))
        if outcome.trial in REJECTED:
            return replace(outcome, head=HeadIdentity(**report["head"]))
        return replace(outcome, result="swapped", head=head)

    def _read(self, texts: TrafficSplit) -> tuple[list[Sample], list[Sample], list[Sample]]:
        teacher, room = ServedTeacher(self._server, self._heads.scratch), self._settings.disk_bytes
        wanted = texts.held_out[:_MOST_HELD_OUT]
        fewest, more = wanted[:FEWEST_CHATS], wanted[FEWEST_CHATS:]
        held_out = teacher.read(fewest, math.inf, math.inf)
        held_out += teacher.read(more, self._at(_HELD_OUT_SHARE), _HELD_OUT_SHARE * room)
        general = teacher.read(general_texts(self._served, teacher), math.inf, math.inf)
        room -= size_of(held_out + general)
        training = teacher.read(texts.training, self._at(_READING_SHARE), room)
        if unread := len(texts.training) - len(training):
            limit = "--disk-gib" if size_of(training) >= room else "--minutes"
            self._say(f"the {unread:,} oldest answers were not read; raise {limit} to use them")
        return training, held_out, general

    def _fit(
        self, drafter: Drafter, target: TargetWeights, texts: Sequence[Sample], leaving: float
    ) -> None:
        """Leaves `drafter` with the weights that a server would load."""
        torch.manual_seed(0)
        self._say(f"learning from {len(texts):,} answers, {answer_tokens(texts):,} tokens")
        if count := refresh_vocabulary(drafter.cpu(), target, texts):
            self._say(f"{count:,} of the traffic's tokens join the draft vocabulary")
        recipe = Recipe(self._served.steps).for_traffic(drafter.head.plan)
        student = Student(drafter, target, channel_sizes(texts), recipe, self._device)
        fit(
            Learner(student, TrainGroup(device=self._device)),
            texts,
            seconds=max(1, self._at(_FITTING_SHARE) - leaving - time.monotonic()),
            checkpoint=None,
            report=self._report,
        )
        for weight in student.finished().parameters():
            weight.data = weight.data.to(getattr(torch, drafter.head.plan.dtype)).float()

    def _report(self, progress: Progress) -> None:
        self._say(f"{progress.done:4.0%}  loss {progress.loss:.3f}")
        _look(self._server, self._heads)  # the last run's head may have passed its trial by now

    def _rounds(self, drafter: Drafter, texts: list[Sample]) -> acceptance.Rounds:
        return acceptance.rounds(drafter.to(self._device), texts, self._served.steps)

    def _swap(self, drafter: Drafter, provenance: dict[str, Any]) -> HeadIdentity:
        target = _look(self._server, self._heads)[0]["target"]
        if target["updates"] != self._served.target_updates:
            raise refusal("the target's weights were updated during this run", "run `learn` again")
        folder = self._heads.next_head()
        drafter.write(drafter.head.plan, folder, provenance)
        reply = self._server.act("swap", head=str(folder), replaces=self._served.head.id)
        return HeadIdentity(**reply["head"])

    def _await_trial(self, head: HeadIdentity) -> Report:
        """For as long as requests come, and there is time."""
        self._say(f"head {head.id} is on trial")
        rounds, changed = None, time.monotonic()
        while True:
            replicas = _look(self._server, self._heads)
            if rounds != (rounds := [each["rounds"] for each in replicas]):
                changed = time.monotonic()
            is_late = time.monotonic() > min(self._at(1), changed + _IDLE_SECONDS)
            if is_late or not any(each["on_trial"] for each in replicas):
                return replicas[0]
            time.sleep(_POLL_SECONDS)

    def _at(self, share: float) -> float:
        return self._started + share * self._settings.seconds


def _provenance(outcome: Outcome, training: list[Sample], times: list[float]) -> dict[str, Any]:
    def date(seconds: float) -> str:
        return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")

    report = outcome.to_json()
    return {
        "version": "1",
        "parent": outcome.head.id,
        "parent_path": outcome.head.path,
        "date": date(time.time()),
        "data": {
            "requests": len(training),
            "answer_tokens": answer_tokens(training),
            "from": date(min(times)),
            "to": date(max(times)),
        },
        "score": {"traffic": report["traffic"], "general": report["general"]},
    }


def _wait_for_traffic(server: AdminClient, heads: HeadFolder, seen: int, wanted: int) -> None:
    while True:
        with contextlib.suppress(Unreachable):
            written = _written(server, heads)
            seen = seen if written >= seen else 0  # the server has restarted
            if written - seen >= wanted:
                return
        time.sleep(_POLL_SECONDS)


def _written(server: AdminClient, heads: HeadFolder) -> int:
    """The requests that the server has recorded."""
    return sum(each.get("recording", {}).get("written", 0) for each in _look(server, heads))


def _look(server: AdminClient, heads: HeadFolder) -> list[Report]:
    replicas = look_and_prune(server, heads.path)
    heads.update_link(replicas)
    return replicas


def _require_device(name: str) -> None:
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = f"cannot train on the device {sanitized(name)}: {sanitized(error)}"
        raise UserError(cause, "give --device cpu, or a GPU with room, as cuda:N") from None
