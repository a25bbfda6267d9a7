"""Chooses the prompts to answer, and keeps the answers on disk so that a run can resume."""

import itertools
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from sgl_eagle3.train.samples import Sample, read_shard, write_shard
from sgl_eagle3.train.teacher import Teacher

_T = TypeVar("_T")
BATCH_TOKENS = 40_000  # prompt and answer slots in one batch of the target's KV cache
_SORTED_POOL = 1024  # prompts sorted by length together, so that a batch has little padding


def mix(files: Sequence[Sequence[_T]], seed: int) -> list[_T]:
    """Takes from each file in turn, so that a large one does not drown the others."""
    rng = random.Random(seed)
    turns = itertools.zip_longest(*(rng.sample(rows, len(rows)) for rows in files))
    return [row for turn in turns for row in turn if row is not None]


def _batches(
    prompts: Iterator[list[int]], max_new_tokens: int, batch_tokens: int
) -> Iterator[list[list[int]]]:
    while pool := sorted(itertools.islice(prompts, _SORTED_POOL), key=len):
        batch: list[list[int]] = []
        for prompt in pool:
            if batch and (len(batch) + 1) * (len(prompt) + max_new_tokens) > batch_tokens:
                yield batch
                batch = []
            batch.append(prompt)
        yield batch


def answer_batches(
    teacher: Teacher,
    prompts: Iterator[list[int]],
    max_new_tokens: int,
    batch_tokens: int,
    folder: Path,
) -> Iterator[list[Sample]]:
    """Yields batch after batch, reading those that an earlier run left in `folder`."""
    for index, batch in enumerate(_batches(prompts, max_new_tokens, batch_tokens)):
        shard = folder / f"features-{index:05}.safetensors"
        if not shard.exists():
            write_shard(shard, teacher.answer(batch, max_new_tokens))
        yield read_shard(shard)
