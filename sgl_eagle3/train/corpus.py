"""Chooses the texts to learn from, has the target answer them, and keeps the answers on disk."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from sgl_eagle3.prompts import Conversation
from sgl_eagle3.ranks import Ranks
from sgl_eagle3.teacher.chat import Chat
from sgl_eagle3.teacher.samples import Sample, Teacher, with_states
from sgl_eagle3.train.settings import Settings
from sgl_eagle3.train.storage import read_shard, write_shard

_T = TypeVar("_T")
_SORTED_POOL = 1024  # prompts sorted by length together, so that a batch has little padding
_HELD_OUT_TEXTS, _HELD_OUT_TOKENS = 64, 32_000


def mix(files: Sequence[Sequence[_T]], seed: int) -> list[_T]:
    """Takes from each file in turn, so that a large one does not drown the others."""
    rng = random.Random(seed)
    turns = itertools.zip_longest(*(rng.sample(rows, len(rows)) for rows in files))
    return [row for turn in turns for row in turn if row is not None]


def texts(
    conversations: Iterable[Conversation], chat: Chat, settings: Settings
) -> Iterator[Sample]:
    """Those that fit the limits. One without an answer is for the target to answer."""
    for conversation in conversations:
        given = list(chat.given_answers(conversation))
        for text in given or [unanswered(chat.prompt(conversation))]:
            if text.prompt_length <= settings.max_prompt_tokens:
                yield replace(text, tokens=text.tokens[: _full_length(text, settings)])


def unanswered(prompt: list[int]) -> Sample:
    return Sample(torch.tensor(prompt), None, len(prompt))


def _full_length(text: Sample, settings: Settings) -> int:
    return text.prompt_length + settings.max_new_tokens


@dataclass(frozen=True)
class Corpus:
    """Shards in a folder that all ranks see. One that is already there is not written again."""

    folder: Path
    settings: Settings
    ranks: Ranks
    teacher: Callable[[], Teacher]  # starts the target, so all ranks call it together
    state_bytes: int  # of one token

    def grow(self, texts: Iterator[Sample]) -> Iterator[list[Path]]:
        """All the shards so far, after each round in which every writer adds one."""
        writers = self.ranks.count if self.settings.engine == "transformers" else 1
        batches, shards = self._batches(texts), list[Path]()
        while some := list(itertools.islice(batches, writers)):
            room = self.settings.disk_gib * 2**30 - sum(path.stat().st_size for path in shards)
            new = [self.shard(len(shards) + index) for index in range(len(some))]
            self._write(new, some, room)
            shards += new
            yield shards

    def shard(self, index: int) -> Path:
        return self.folder / f"features-{index:05}.safetensors"

    def answered_by_target(self, samples: list[Sample], name: str) -> list[Sample]:
        path = self.folder / f"{name}.safetensors"
        self._write([path], [[unanswered(sample.prompt) for sample in samples]], room=0)
        return read_usable([path])

    def _batches(self, texts: Iterator[Sample]) -> Iterator[list[Sample]]:
        while pool := list(itertools.islice(texts, _SORTED_POOL)):
            batch: list[Sample] = []
            for text in sorted(pool, key=lambda text: text.prompt_length):
                slots = (len(batch) + 1) * _full_length(text, self.settings)
                if batch and slots > self.settings.batch_tokens:
                    yield batch
                    batch = []
                batch.append(text)
            yield batch

    def _write(self, paths: list[Path], batches: list[list[Sample]], room: float) -> None:
        if self.ranks.firsts(all(path.exists() for path in paths)):
            return
        teacher = self.teacher()
        for writer, (path, batch) in enumerate(zip(paths, batches, strict=True)):
            room -= self.state_bytes * sum(_full_length(text, self.settings) for text in batch)
            if writer == self.ranks.rank and not path.exists():
                samples = [text for text in batch if len(text.answer)]
                if prompts := [text.prompt for text in batch if not len(text.answer)]:
                    samples += teacher.answer(prompts, self.settings.max_new_tokens)
                keep = room >= 0
                write_shard(path, with_states(samples, teacher) if keep else samples, keep)
        self.ranks.wait_for_all()


def read_usable(shards: Iterable[Path]) -> list[Sample]:
    """The target itself writes an answer's first token, so a head learns from the second on."""
    return [sample for shard in shards for sample in read_shard(shard) if len(sample.answer) > 1]


def hold_out(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Those to learn from, and up to a tenth to measure on. No prompt is in both."""
    samples = random.Random(0).sample(samples, len(samples))
    distinct = list({tuple(sample.prompt): sample for sample in samples}.values())
    most = distinct[: min(_HELD_OUT_TEXTS, 1 + len(distinct) // 10)]
    before = itertools.accumulate((len(sample.tokens) for sample in most), initial=0)
    held = [s for s, tokens in zip(most, before, strict=False) if tokens < _HELD_OUT_TOKENS]
    prompts = {tuple(sample.prompt) for sample in held}
    return [sample for sample in samples if tuple(sample.prompt) not in prompts], held
