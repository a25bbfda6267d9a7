"""Has the target answer until there is enough, or prompts or time run out. The answers are kept."""

import itertools
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sgl_eagle3.errors import UserError
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import GoOn, Sample, Teacher, answer_tokens
from sgl_eagle3.train.corpus import (
    PromptId,
    UsableTexts,
    first_turns,
    full_length,
    hold_out,
    read_usable,
    turns_before,
    unanswered,
)
from sgl_eagle3.train.settings import Settings
from sgl_eagle3.train.storage import read_manifest, read_shard, write_manifest, write_shard
from sgl_eagle3.train.timetable import Heartbeat, Timetable
from sgl_eagle3.train.workspace import digest

Limit = Literal["prompts", "minutes", "answer-tokens"]

_GIVEN_ANSWERS_PART = 2 / 3  # of the time; the rest is for the target's held-out answers
_WORTHWHILE_PART = 0.25  # of a batch; less would give only the answers' first words
_SORTED_POOL = 1024  # prompts sorted by length together, so that a batch has little padding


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
        texts: UsableTexts,
        work: Path,
        teacher: Callable[[], Teacher],
        state_bytes: int,
    ) -> Answers:
        settings, ranks = self._settings, self._ranks
        store = _Shards(work, settings, ranks, teacher, state_bytes, self._go_on)
        manifest = work / f"answers-{digest(settings.answer_tokens, settings.minutes)}.json"
        wanted = read_manifest(manifest) if ranks.broadcast(manifest.exists()) else None
        samples: list[Sample] = []
        count, began, has_more = 0, time.monotonic(), False
        for shards, texts_remain in store.grow(iter(texts)):
            has_more = texts_remain
            samples += read_usable(shards[count:wanted])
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
        found_in_tokens = turns_before(samples) if texts.has_recorded else {}
        chats = first_turns(samples, found_in_tokens | texts.turn_before)
        apart = chats if settings.holds_out_chats else None
        samples, held_out = hold_out(samples, apart, settings.fewest_held_out)
        if samples and settings.keep_answers:  # a server accepts only what the target would say
            self._part = 1
            held_out = store.answered_by_target(held_out, count)
        if not samples or not held_out:
            raise too_few(min(1, len(held_out)), texts)
        for line in texts.skipped():
            self._output.say(line)
        cut = sum(len(each.answer) == settings.max_new_tokens for each in samples + held_out)
        # Most are cut if the target reasons first. A given answer may lose its tool call.
        are_given = settings.keep_answers or texts.has_recorded
        if 2 * cut > len(samples + held_out) or (cut and are_given):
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


def too_few(count: int, texts: UsableTexts) -> UserError:
    cause = f"{count} different chats gave an answer of 2 tokens or more, and 2 are needed"
    return UserError(
        "\n  ".join([cause, *texts.skipped()]),
        "add prompts, or raise --max-prompt-tokens or --max-new-tokens",
    )


@dataclass(frozen=True)
class _Job:
    is_answered: bool
    keeps_states: bool


@dataclass(frozen=True)
class _Shards:
    """Shards in a folder that all ranks see. No prompt is answered twice."""

    folder: Path
    settings: Settings
    ranks: TrainGroup
    teacher: Callable[[], Teacher]  # starts the target, so all ranks call it together
    state_bytes: int  # of one token
    go_on: GoOn

    def grow(self, texts: Iterator[Sample]) -> Iterator[tuple[list[Path], bool]]:
        """After each round, in which every writer adds one: all shards, and if texts remain."""
        writers = self.ranks.count if self.settings.engine == "transformers" else 1
        batches, shards = self._batches(texts), list[Path]()
        some = list(itertools.islice(batches, writers))
        while some:
            new = [self._shard(len(shards) + index) for index in range(len(some))]
            self._write(new, some, earlier=shards)
            shards += new
            some = list(itertools.islice(batches, writers))
            yield shards, bool(some)

    def answered_by_target(self, samples: list[Sample], shards: int) -> list[Sample]:
        path = self.folder / f"held-out-{shards}.safetensors"
        prompts = [unanswered(sample.prompt) for sample in samples]
        self._write([path], [prompts], earlier=map(self._shard, range(shards)))
        return read_usable([path])

    def _shard(self, index: int) -> Path:
        return self.folder / f"features-{index:05}.safetensors"

    def _batches(self, texts: Iterator[Sample]) -> Iterator[list[Sample]]:
        rng = random.Random(0)
        while pool := list(itertools.islice(texts, _SORTED_POOL)):
            batches: list[list[Sample]] = [[]]
            for text in sorted(pool, key=lambda text: text.prompt_length):
                slots = (len(batches[-1]) + 1) * full_length(text, self.settings)
                if batches[-1] and slots > self.settings.batch_tokens:
                    batches.append([])
                batches[-1].append(text)
            # A run that stops within a pool must not be left with its shortest prompts.
            yield from rng.sample(batches, len(batches))

    def _write(
        self, paths: list[Path], batches: list[list[Sample]], earlier: Iterable[Path]
    ) -> None:
        """Rank i writes the i-th. Only rank 0 looks first, since NFS remembers a missing file."""
        rank = self.ranks.rank
        jobs = self.ranks.broadcast(self._jobs(paths, batches, earlier) if rank == 0 else {})
        if not jobs:
            return
        teacher = self.teacher()
        if job := jobs.get(rank):
            texts = read_shard(paths[rank]) if job.is_answered else batches[rank]
            samples = [text for text in texts if len(text.answer)]
            samples += self._answer([text for text in texts if not len(text.answer)], teacher)
            if job.keeps_states and any(sample.states is None for sample in samples):
                write_shard(paths[rank], samples, keep_states=False)  # in case the reading fails
            write_shard(paths[rank], samples, job.keeps_states, teacher)
        self.ranks.wait_for_all()

    def _answer(self, texts: list[Sample], teacher: Teacher) -> list[Sample]:
        """Held-out prompts come in all lengths, and may need several batches."""
        samples: list[Sample] = []
        for batch in self._batches(iter(texts)):
            prompts = [text.prompt for text in batch]
            samples += teacher.answer(prompts, self.settings.max_new_tokens, self.go_on)
            if not self.go_on(0):
                break
        return samples

    def _jobs(
        self, paths: list[Path], batches: list[list[Sample]], earlier: Iterable[Path]
    ) -> dict[int, _Job]:
        room = self.settings.disk_gib * 2**30 - sum(path.stat().st_size for path in earlier)
        jobs = {}
        for rank, (path, batch) in enumerate(zip(paths, batches, strict=True)):
            room -= self.state_bytes * sum(full_length(text, self.settings) for text in batch)
            if not path.exists() or (room >= 0 and read_shard(path)[0].states is None):
                jobs[rank] = _Job(is_answered=path.exists(), keeps_states=room >= 0)
        return jobs
