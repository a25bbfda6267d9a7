"""One round: read the traffic's states, fine-tune, judge and swap. Only that changes the server."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import torch

from sgl_eagle3.checkpoint.export import write_head
from sgl_eagle3.checkpoint.head import read_head
from sgl_eagle3.checkpoint.identity import HeadIdentity
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.learn.general import general_texts
from sgl_eagle3.learn.heads import HeadFolder
from sgl_eagle3.learn.outcome import Outcome
from sgl_eagle3.learn.served import Served
from sgl_eagle3.learn.settings import Settings
from sgl_eagle3.learn.teacher import ServedTeacher, size_of
from sgl_eagle3.learn.texts import FEWEST_HELD_OUT, Texts, recorded_texts
from sgl_eagle3.learn.vocabulary import refresh_vocabulary
from sgl_eagle3.model import acceptance
from sgl_eagle3.model.drafter import Drafter
from sgl_eagle3.model.loading import TargetWeights, load_drafter
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import Sample, answer_tokens, passes
from sgl_eagle3.servers.admin import AdminClient
from sgl_eagle3.train.fit import Learner, fit
from sgl_eagle3.train.judge import Comparison
from sgl_eagle3.train.recipe import Recipe
from sgl_eagle3.train.student import Student, channel_sizes

Say = Callable[[str], None]

_MOST_HELD_OUT = 256
_SAMPLED_TOKENS = 16_000  # for the sizes of the states
# Shares of the time, and of the disk, at which reading ends.
_HELD_OUT_SHARE, _READING_SHARE = 0.15, 0.5
_FITTING_SHARE = 0.95


class Round:
    def __init__(
        self, server: AdminClient, settings: Settings, heads: HeadFolder, say: Say
    ) -> None:
        self._server, self._settings, self._heads, self._say = server, settings, heads, say
        self._started, self._device = time.monotonic(), torch.device(settings.device)
        self._served = Served.of(server.replicas_for_admin()[0])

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
        traffic = Comparison.of(before[0], self._rounds(drafter, held_out), range(len(held_out)))
        on_general = (
            Comparison.of(before[1], self._rounds(drafter, general), range(len(general)))
            if general
            else None
        )

        outcome = Outcome("kept", served.head, texts.prompts, None, traffic, on_general)
        if not traffic.is_a_clear_gain:
            more = traffic.more_data_needed
            return replace(outcome, more_prompts=math.ceil(more * texts.prompts) if more else None)
        head = self._swap(drafter, _provenance(outcome, training, texts.times))
        return replace(outcome, result="swapped", head=head)

    def _read(self, texts: Texts) -> tuple[list[Sample], list[Sample], list[Sample]]:
        teacher, room = ServedTeacher(self._server, self._heads.work), self._settings.disk_bytes
        wanted = texts.held_out[:_MOST_HELD_OUT]
        fewest, more = wanted[:FEWEST_HELD_OUT], wanted[FEWEST_HELD_OUT:]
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
        sizes = channel_sizes(next(passes(texts, _SAMPLED_TOKENS)))
        student = Student(drafter, target, sizes, recipe, self._device)
        fit(
            Learner(student, TrainGroup(device=self._device)),
            texts,
            seconds=max(1, self._at(_FITTING_SHARE) - leaving - time.monotonic()),
            checkpoint=None,
            report=lambda progress: self._say(f"{progress.done:4.0%}  loss {progress.loss:.3f}"),
        )
        for weight in student.finished().parameters():
            weight.data = weight.data.to(getattr(torch, drafter.head.plan.dtype)).float()

    def _rounds(self, drafter: Drafter, texts: list[Sample]) -> list[list[acceptance.Round]]:
        return acceptance.rounds(drafter.to(self._device), texts, self._served.steps)

    def _swap(self, drafter: Drafter, provenance: dict[str, Any]) -> HeadIdentity:
        plan, folder = drafter.head.plan, self._heads.next_head()
        mapped = plan if plan.token_map == "none" else replace(plan, token_map="d2t")
        write_head(mapped, drafter.tensors(), folder, provenance)
        reply = self._server.act("swap", head=str(folder), replaces=self._served.head.id)
        self._heads.mark_as_served(folder)
        return HeadIdentity(**reply["head"])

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
