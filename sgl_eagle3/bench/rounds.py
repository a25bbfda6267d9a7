"""Gives engines the same prompts in turn, so that a noisy machine slows all of them alike."""

import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from sgl_eagle3.servers.client import Answer, TokenIds

MAX_NEW_TOKENS = 128
_WARM_UP_TOKENS = 24
_WAVES = 2  # prompts for each place in flight, so that new ones arrive among running ones


class Engine(Protocol):
    name: str

    def answer(self, prompt: TokenIds, max_new_tokens: int, cache_salt: str) -> Answer: ...


@dataclass(frozen=True)
class Load:
    prompts: Sequence[TokenIds]
    concurrency: int = 1
    max_new_tokens: int = MAX_NEW_TOKENS
    repeats: int = 1

    @property
    def groups(self) -> list[list[TokenIds]]:
        """The prompts of each turn. A short list is filled up from its start."""
        count = len(self.prompts)
        wanted = 1 if self.concurrency == 1 else _WAVES * self.concurrency
        turns = max(1, count // wanted)
        total = max(count, self.concurrency)
        edges = [total * turn // turns for turn in range(turns + 1)]
        spans = zip(edges, edges[1:], strict=False)
        return [[self.prompts[at % count] for at in range(*span)] for span in spans]


@dataclass(frozen=True)
class Turn:
    """One engine's answers to one group of prompts, and the wall-clock time that they took."""

    engine: str
    repeat: int
    group: int
    answers: list[Answer]
    seconds: float

    @property
    def tokens(self) -> int:
        return sum(len(answer.token_ids) for answer in self.answers)


def alternate(engines: Sequence[Engine], load: Load) -> Iterator[Turn]:
    """Warms the engines up, then yields a turn for each repeat, group and engine."""
    groups, warm_up = load.groups, min(_WARM_UP_TOKENS, load.max_new_tokens)
    for engine in engines:
        answer_all(engine, groups[0][: load.concurrency], load.concurrency, warm_up, new_salt())
    for repeat in range(load.repeats):
        salt = new_salt()
        for index, group in enumerate(groups):
            # Going second finds other clocks and caches than going first.
            first = (index + repeat) % len(engines)
            for engine in [*engines[first:], *engines[:first]]:
                start = time.perf_counter()
                answers = answer_all(engine, group, load.concurrency, load.max_new_tokens, salt)
                yield Turn(engine.name, repeat, index, answers, time.perf_counter() - start)


def answer_all(
    engine: Engine, prompts: Sequence[TokenIds], concurrency: int, max_new_tokens: int, salt: str
) -> list[Answer]:
    """Keeps `concurrency` requests in flight until the prompts run out."""
    pool = ThreadPoolExecutor(concurrency)
    try:
        return list(pool.map(lambda prompt: engine.answer(prompt, max_new_tokens, salt), prompts))
    finally:  # Ctrl-C must not wait for the answers
        pool.shutdown(wait=False, cancel_futures=True)


def new_salt() -> str:
    """Starts from an empty prefix cache, without flushing that of a server that others use."""
    return uuid.uuid4().hex
