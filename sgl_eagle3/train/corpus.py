"""Chooses the texts to learn from, has the target answer them, and keeps the answers on disk."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from sgl_eagle3.devices import TrainGroup
from sgl_eagle3.prompts import Conversation
from sgl_eagle3.samples import GoOn, Sample, Teacher
from sgl_eagle3.teacher.chat import Chat, Skipped, TemplateRefusal
from sgl_eagle3.train.chats import PromptId, by_chat, first_turns, in_turn
from sgl_eagle3.train.judge import FEWEST_CHATS
from sgl_eagle3.train.settings import Settings
from sgl_eagle3.train.storage import read_shard, write_shard

_T = TypeVar("_T")
_SORTED_POOL = 1024  # prompts sorted by length together, so that a batch has little padding
_HELD_OUT_TEXTS, _HELD_OUT_TOKENS = 64, 32_000
_REPEATS = {
    True: "the same turn as in an earlier row",
    False: "the same as an earlier prompt; later turns count only with --keep-answers",
}


def mix(files: Sequence[Sequence[_T]], seed: int) -> list[_T]:
    """Takes from each file in turn, so that a large one does not drown the others."""
    rng = random.Random(seed)
    return in_turn(rng.sample(rows, len(rows)) for rows in files)


class UsableTexts:
    """The texts that fit the limits. One without an answer is for the target to answer."""

    def __init__(self, chats: Sequence[Conversation], chat: Chat, settings: Settings) -> None:
        self._conversations, self._chat, self._settings = chats, chat, settings
        self._skipped = Skipped()
        self.turn_before: dict[PromptId, PromptId] = {}

    def __iter__(self) -> Iterator[Sample]:
        settings, seen = self._settings, set[int]()
        limit = settings.max_prompt_tokens
        for turns in self._conversations:
            try:
                found = list(self._chat.given_answers(turns))
                found = found or [unanswered(self._chat.prompt(turns))]
            except TemplateRefusal as refusal:
                self._skipped.add(f"the chat template says: {refusal}", turns)
                continue
            for earlier, later in itertools.pairwise(map(PromptId.of, found)):
                self.turn_before.setdefault(later, earlier)
            for text in found:
                tokens = text.tokens[: _full_length(text, settings)]
                key = hash((text.prompt_length, *tokens.tolist()))
                if text.prompt_length > limit:
                    self._skipped.add(f"longer than --max-prompt-tokens {limit}", turns)
                elif key in seen and settings.skips_repeats:
                    # In a log of requests, each row holds all earlier turns of its chat again.
                    self._skipped.add(_REPEATS[settings.keep_answers], turns)
                else:
                    seen.add(key)
                    yield replace(text, tokens=tokens)

    def skipped(self) -> list[str]:
        return self._skipped.lines() + self._chat.omissions()


def unanswered(prompt: list[int]) -> Sample:
    return Sample(torch.tensor(prompt), None, len(prompt))


def _full_length(text: Sample, settings: Settings) -> int:
    return text.prompt_length + settings.max_new_tokens


@dataclass(frozen=True)
class _Job:
    is_answered: bool
    keeps_states: bool


@dataclass(frozen=True)
class Corpus:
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
                slots = (len(batches[-1]) + 1) * _full_length(text, self.settings)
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
            room -= self.state_bytes * sum(_full_length(text, self.settings) for text in batch)
            if not path.exists() or (room >= 0 and read_shard(path)[0].states is None):
                jobs[rank] = _Job(is_answered=path.exists(), keeps_states=room >= 0)
        return jobs


def read_usable(shards: Iterable[Path]) -> list[Sample]:
    """The target itself writes an answer's first token, so a head learns from the second on."""
    return [sample for shard in shards for sample in read_shard(shard) if len(sample.answer) > 1]


def hold_out(
    samples: Sequence[Sample],
    chats: Mapping[PromptId, PromptId] | None = None,
    fewest: int = FEWEST_CHATS,
) -> tuple[list[Sample], list[Sample]]:
    """Those to learn from, and about a tenth to measure on. No chat is in both.

    Long texts take long to measure, so fewer are held out, down to one each of `fewest` chats.
    """
    samples = random.Random(0).sample(samples, len(samples))
    chats = chats or first_turns(samples, {})
    found = by_chat(samples, chats)
    most = min(_HELD_OUT_TEXTS, 1 + sum(map(len, found)) // 10)
    fewest = min(fewest, 1 + len(found) // 10)
    found.sort(key=lambda turns: max(most, len(turns)))  # a long chat is worth more when learned
    held: list[list[Sample]] = []
    for turns in found:
        if len(held) >= fewest and (len(turns) > most or _is_enough(in_turn(held), most)):
            break
        held.append(turns)
    measured = in_turn(held)
    while len(measured) > len(held) and _is_enough(measured[:-1], most):
        measured.pop()
    kept_apart = {chats[PromptId.of(text)] for text in measured}
    return [text for text in samples if chats[PromptId.of(text)] not in kept_apart], measured


def _is_enough(held_out: list[Sample], most: int) -> bool:
    return len(held_out) >= most or sum(len(text.tokens) for text in held_out) >= _HELD_OUT_TOKENS
