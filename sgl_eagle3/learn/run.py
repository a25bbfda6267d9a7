"""A round of `learn`: reads the traffic's states, fits a head, judges it and rolls it out."""

import contextlib
import itertools
import math
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.errors import UserError
from sgl_eagle3.findings import Refusal
from sgl_eagle3.learn.heads import HeadFolder
from sgl_eagle3.learn.outcome import Lineage, Outcome
from sgl_eagle3.learn.served import Copies, Deployment
from sgl_eagle3.learn.states import StateReader
from sgl_eagle3.learn.texts import (
    Recorded,
    TrafficSplit,
    fetch_traffic,
    general_texts,
    refresh_vocabulary,
    split_traffic,
)
from sgl_eagle3.model import acceptance
from sgl_eagle3.model.acceptance import FEWEST_CHATS, Comparison
from sgl_eagle3.model.drafter import Drafter
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import Sample, answer_tokens
from sgl_eagle3.servers.fleet import Fleet
from sgl_eagle3.servers.rollout import REJECTED
from sgl_eagle3.train.budget import free_memory
from sgl_eagle3.train.estimate import learning_seconds
from sgl_eagle3.train.fit import Learner, Progress, fit
from sgl_eagle3.train.settings import Recipe
from sgl_eagle3.train.student import Student, channel_sizes, new_drafter
from sgl_eagle3.train.timetable import Heartbeat, Say

SETBACKS = (UserError, Refusal, OSError)  # of a server or of the disk, and so perhaps passing

_FEWEST_LEARNED = 64  # answers; a gain from fewer would be luck
# Each is a share of the time that is left when that phase begins.
_FETCHING_SHARE, _READING_SHARE, _GENERAL_SHARE = 0.1, 0.28, 0.04
# Of the round, for the swap; a fleet's other servers also wait for the first one's trial.
_SWAP_SHARE, _ROLLOUT_SHARE = 0.05, 0.15
_LEARNING_SHARE = 0.5  # that is sure to be left


@dataclass(frozen=True)
class Settings:
    """What the user asked for. cli/learn.py explains each field."""

    out: Path
    seconds: float  # of one round
    device: str
    disk_bytes: int
    watch: bool
    dry_run: bool


class _TooLittleTime(Exception):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds  # that a round would need


class Run:
    def __init__(
        self, fleet: Fleet, settings: Settings, heads: HeadFolder, output: Heartbeat, started: float
    ) -> None:
        self._fleet, self._settings, self._heads, self._output = fleet, settings, heads, output
        self._started, self._end = started, started + settings.seconds
        self._say, self._device = output.say, torch.device(settings.device)
        catch_up(fleet, heads, settings, self._say)
        self._served = Deployment.of(heads.look(fleet), self._say)
        self._lineage = Lineage(heads.localized(self._served.head))

    def run(self) -> Outcome:
        served, until = self._served, self._after(_FETCHING_SHARE)
        texts = split_traffic(fetch_traffic(list(served.servers), until, self._say), served)
        if texts.left_out:
            self._say(f"left out {texts.left_out:,} requests: too long, or with hardly an answer")
        kept = Outcome("kept", self._heads.localized(served.head), texts.prompts)
        if texts.missing_prompts and time.monotonic() > until:  # more may be recorded
            return self._too_little_time(kept, seconds=0)
        if texts.missing_prompts:
            return replace(kept, result="too-little-data", more_prompts=texts.missing_prompts)
        try:
            return self._learn(texts, kept)
        except _TooLittleTime as lack:
            return self._too_little_time(kept, lack.seconds)

    def _too_little_time(self, kept: Outcome, seconds: float) -> Outcome:
        minutes = math.ceil(max(seconds, 1.5 * self._settings.seconds) / 60)
        return replace(kept, result="too-little-time", minutes=minutes)

    def _learn(self, texts: TrafficSplit, kept: Outcome) -> Outcome:
        self._output.doing = "fetching the head, and the target's embedding and lm_head"
        copies = self._served.fetch(self._heads.scratch)
        fewest = min(_FEWEST_LEARNED, len(texts.training))
        read, general = self._read(self._affordable(texts, copies.plan, fewest), copies, fewest)
        training = [each for each in read if not each.is_held_out]
        held_out = [each for each in read if each.is_held_out]
        if unread := len(texts.training) - len(training):
            self._say(f"the {unread:,} oldest answers did not fit in the time or the room")

        judged, began = ([each.text for each in held_out], general), time.monotonic()
        before = self._judge(copies.drafter, judged)
        drafter = self._fit(copies, training, fewest, leaving=time.monotonic() - began)
        after = self._judge(drafter, judged)
        traffic = Comparison.of(before[0], after[0], [each.chat for each in held_out])
        on_general = Comparison.of(before[1], after[1], range(len(general))) if general else None
        outcome = replace(kept, traffic=traffic, general=on_general)
        if not traffic.is_a_clear_gain:
            more = traffic.more_data_needed
            return replace(outcome, more_prompts=math.ceil(more * texts.prompts) if more else None)
        return self._publish(drafter, outcome, training)

    def _affordable(self, texts: TrafficSplit, plan: Plan, fewest: int) -> list[Recorded]:
        """As many as one pass can learn from in the time; reading more would be wasted."""
        queue = texts.in_reading_order()
        tokens = [len(each.text.answer) for each in queue]
        one_pass = replace(self._recipe(plan, texts.training), epochs=1)
        seconds = learning_seconds(plan, one_pass, sum(tokens), self._device) / _LEARNING_SHARE
        per_token, left = seconds / sum(tokens), self._end - time.monotonic()
        least = per_token * answer_tokens(each.text for each in texts.training[:fewest])
        if least > left:
            raise _TooLittleTime(self._settings.seconds - left + least)
        count = sum(per_token * so_far <= left for so_far in itertools.accumulate(tokens))
        return queue[: max(count, 2 * fewest)]

    def _read(
        self, queue: list[Recorded], copies: Copies, fewest: int
    ) -> tuple[list[Recorded], list[Sample]]:
        """The first of the queue with their states, and the general texts with theirs."""
        self._say(f"reading hidden states for {len(queue):,} requests")
        folder = self._heads.scratch if self._settings.disk_bytes else None
        if folder:  # the new head needs room too
            room = min(self._settings.disk_bytes, shutil.disk_usage(folder).free / 2)
        else:
            room = free_memory(TrainGroup()) / 2

        def show(done: int, wanted: int) -> None:
            self._output.doing = f"reading: {done:,} of {wanted:,} texts"

        reader = StateReader(self._served.servers, copies.plan, folder, show, self._say)
        texts, began, until = [r.text for r in queue], time.monotonic(), self._after(_READING_SHARE)
        needed = [each.text for each in queue if not each.is_held_out][:fewest]

        def lack_of_time() -> _TooLittleTime:
            """At the pace so far, and if only their answers had to be read."""
            pace = (time.monotonic() - began) / max(1, reader.tokens)
            reading = pace * answer_tokens([*texts[:FEWEST_CHATS], *needed])
            return _TooLittleTime(began - self._started + reading / _READING_SHARE)

        found = reader.read(texts[:FEWEST_CHATS], until, math.inf)
        if len(found) < FEWEST_CHATS or lack_of_time().seconds > self._settings.seconds:
            raise lack_of_time()
        more = reader.read(texts[FEWEST_CHATS:], until, room)
        found |= {FEWEST_CHATS + number: text for number, text in more.items()}
        if sum(not queue[number].is_held_out for number in found) < fewest:
            if reader.bytes >= room:
                cause = f"the states of {fewest} answers do not fit in {room / 2**30:.2g} GiB"
                raise UserError(cause, "raise --disk-gib, or make room on the disk of --out")
            raise lack_of_time()

        self._output.doing = "answering general prompts"
        until = self._after(_GENERAL_SHARE)
        general = general_texts(self._served, copies.general_prompts, until, self._say)
        general = list(reader.read(general, self._after(_GENERAL_SHARE), math.inf).values())
        read = [replace(queue[number], text=text) for number, text in found.items()]
        return read, general if len(general) >= FEWEST_CHATS else []

    def _recipe(self, plan: Plan, training: list[Recorded]) -> Recipe:
        recipe = Recipe(self._served.steps)
        if self._lineage.is_blank:
            return recipe.for_blank(plan)
        if not self._lineage.is_from_blank:
            return recipe.for_traffic(plan)
        learned = self._lineage.requests_with([each.time for each in training])
        return recipe.for_growing(plan, len(training) / learned)

    def _fit(
        self, copies: Copies, training: list[Recorded], fewest: int, leaving: float
    ) -> Drafter:
        """With the weights that a server would load."""
        torch.manual_seed(0)
        plan, target, texts = copies.plan, copies.target, [each.text for each in training]
        self._say(f"learning from {len(texts):,} answers, {answer_tokens(texts):,} tokens")
        self._output.doing = "setting up the head"
        ranks, recipe = TrainGroup(device=self._device), self._recipe(plan, training)
        drafter, sizes = copies.drafter.cpu(), channel_sizes(texts)
        if self._lineage.is_blank:
            drafter = new_drafter(plan, target, texts, sizes, recipe, ranks)
        elif count := refresh_vocabulary(drafter, target, texts):
            self._say(f"{count:,} of the traffic's tokens join the draft vocabulary")
        student = Student(drafter, target, sizes, recipe, self._device)
        closing = _ROLLOUT_SHARE if len(self._served.servers) > 1 else _SWAP_SHARE

        def report(progress: Progress) -> None:
            self._say(f"{progress.done:4.0%}  loss {progress.loss:.3f}")
            if progress.done < 1:
                catch_up(self._fleet, self._heads, self._settings, self._say)

        def on_update(done: float) -> None:
            self._output.doing = f"learning: {done:.1%}"

        seconds = self._end - closing * self._settings.seconds - leaving - time.monotonic()
        learner, seconds = Learner(student, ranks), max(1, seconds)
        taken = fit(
            learner, texts, seconds=seconds, checkpoint=None, report=report, on_update=on_update
        )
        if taken < fewest:
            raise _TooLittleTime(self._settings.seconds + seconds * (fewest / taken - 1))
        for weight in student.finished().parameters():
            weight.data = weight.data.to(getattr(torch, plan.dtype)).float()
        return drafter

    def _judge(self, drafter: Drafter, sets: Sequence[list[Sample]]) -> list[acceptance.Rounds]:
        self._output.doing = "judging on the held-out answers"
        drafter = drafter.to(self._device)
        return [acceptance.rounds(drafter, texts, self._served.steps) for texts in sets]

    def _publish(self, drafter: Drafter, outcome: Outcome, training: list[Recorded]) -> Outcome:
        with contextlib.suppress(UserError):  # the head is kept for when they answer again
            self._served.require_same_target(self._heads.look(self._fleet))
        folder, tokens = self._heads.next_head(), answer_tokens(each.text for each in training)
        provenance = self._lineage.provenance(outcome, [each.time for each in training], tokens)
        drafter.write(drafter.head.plan, folder, provenance)
        if self._settings.dry_run:
            return replace(outcome, result="would-swap", folder=folder)
        self._output.doing = "rolling the head out"
        parent = str(self._served.head.id)
        rollout = self._heads.roll_out(self._fleet, folder, parent, self._end, self._say)
        outcome = replace(outcome, head=rollout.head, folder=folder, rollout=rollout)
        return outcome if rollout.trial in REJECTED else replace(outcome, result="swapped")

    def _after(self, share: float) -> float:
        now = time.monotonic()
        return now + share * (self._end - now)


def catch_up(fleet: Fleet, heads: HeadFolder, settings: Settings, say: Say) -> None:
    """No fault here may cost a round its work. If it lasts, the next look meets it too."""
    if not settings.dry_run:
        with contextlib.suppress(*SETBACKS):
            heads.catch_up(fleet, say)
