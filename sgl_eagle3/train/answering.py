"""Collects answers until there are enough, the prompts run out or their time is over."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sgl_eagle3.devices import TrainGroup
from sgl_eagle3.errors import UserError
from sgl_eagle3.samples import Sample, Teacher, answer_tokens
from sgl_eagle3.train import corpus
from sgl_eagle3.train.chats import PromptId, first_turns
from sgl_eagle3.train.heartbeat import Heartbeat
from sgl_eagle3.train.settings import Settings
from sgl_eagle3.train.storage import read_manifest, write_manifest
from sgl_eagle3.train.timetable import Timetable
from sgl_eagle3.train.workspace import digest

Limit = Literal["prompts", "minutes", "answer-tokens"]

_GIVEN_ANSWERS_PART = 2 / 3  # of the time; the rest is for the target's held-out answers
_WORTHWHILE_PART = 0.25  # of a batch; less would give only the answers' first words


@dataclass(frozen=True)
class Answers:
    to_learn: list[Sample]
    held_out: list[Sample]
    chats: list[PromptId]  # of each held-out text
    limit: Limit  # why there are no more


class Answering:
    def __init__(
        self, settings: Settings, ranks: TrainGroup, timetable: Timetable, output: Heartbeat
    ) -> None:
        self._settings, self._ranks = settings, ranks
        self._timetable, self._output = timetable, output
        self._part = _GIVEN_ANSWERS_PART if settings.keep_answers else 1
        self._tokens, self._lock = 0, threading.Lock()

    def collect(
        self,
        texts: corpus.UsableTexts,
        work: Path,
        teacher: Callable[[], Teacher],
        state_bytes: int,
    ) -> Answers:
        settings, ranks = self._settings, self._ranks
        store = corpus.Corpus(work, settings, ranks, teacher, state_bytes, self._go_on)
        manifest = work / f"answers-{digest(settings.answer_tokens, settings.minutes)}.json"
        wanted = read_manifest(manifest) if ranks.broadcast(manifest.exists()) else None
        samples: list[Sample] = []
        count, began, has_more = 0, time.monotonic(), False
        for shards, texts_remain in store.grow(iter(texts)):
            has_more = texts_remain
            samples += corpus.read_usable(shards[count:wanted])
            count, self._tokens = len(shards[:wanted]), answer_tokens(samples)
            self._output.say(f"{len(samples):,} answers so far, {self._tokens:,} tokens")
            took, began = self._timetable.seconds_answering_since(began), time.monotonic()
            is_late = self._timetable.seconds_to_answer(self._part) < _WORTHWHILE_PART * took
            is_enough = self._tokens >= settings.answer_tokens or (is_late and len(samples) > 1)
            if count == wanted or (wanted is None and ranks.broadcast(is_enough)):
                break
        if ranks.rank == 0:
            write_manifest(manifest, count)
        limit = self._limit(has_more)
        chats = first_turns(samples, texts.turn_before)
        apart = chats if settings.holds_out_chats else None
        samples, held_out = corpus.hold_out(samples, apart, settings.fewest_held_out)
        if samples and settings.keep_answers:  # a server accepts only what the target would say
            self._part = 1
            held_out = store.answered_by_target(held_out, count)
        if not samples or not held_out:
            raise too_few(min(1, len(held_out)), texts)
        for line in texts.skipped():
            self._output.say(line)
        cut = sum(len(each.answer) == settings.max_new_tokens for each in samples + held_out)
        # Most are cut if the target reasons first. A given answer may lose its tool call.
        if 2 * cut > len(samples + held_out) or (cut and settings.keep_answers):
            self._output.say(
                f"{cut:,} of {len(samples + held_out):,} answers end at --max-new-tokens "
                f"{settings.max_new_tokens}; raise it for the head to learn how they go on"
            )
        return Answers(samples, held_out, [chats[PromptId.of(text)] for text in held_out], limit)

    def _limit(self, has_more: bool) -> Limit:
        if not has_more:
            return "prompts"
        is_timed = self._settings.minutes and self._tokens < self._settings.answer_tokens
        return "minutes" if is_timed else "answer-tokens"

    def _go_on(self, new_tokens: int) -> bool:
        with self._lock:
            self._tokens += new_tokens
            self._output.doing = f"answering: {self._tokens:,} tokens"
        return self._timetable.seconds_to_answer(self._part) > 0


def too_few(count: int, texts: corpus.UsableTexts) -> UserError:
    cause = f"{count} different chats gave an answer of 2 tokens or more, and 2 are needed"
    return UserError(
        "\n  ".join([cause, *texts.skipped()]),
        "add prompts, or raise --max-prompt-tokens or --max-new-tokens",
    )
