"""Gives both servers the same prompts in turn, so that a noisy machine slows both alike."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sgl_eagle3.bench.client import Completion, TokenIds
from sgl_eagle3.bench.pair import Pair

MAX_NEW_TOKENS = 128
WARM_UP_TOKENS = 16

Complete = Callable[[list[TokenIds], int], list[Completion]]


@dataclass(frozen=True)
class Turn:
    """One engine's answers to one batch, and the wall-clock time that they took."""

    completions: list[Completion]
    seconds: float

    @property
    def tokens(self) -> int:
        return sum(len(completion.token_ids) for completion in self.completions)


@dataclass(frozen=True)
class Round:
    repeat: int
    batch: int
    plain: Turn
    eagle3: Turn


def take_turn(complete: Complete, prompts: list[TokenIds], max_new_tokens: int) -> Turn:
    start = time.perf_counter()
    completions = complete(prompts, max_new_tokens)
    return Turn(completions, time.perf_counter() - start)


def batched(prompts: list[TokenIds], concurrency: int) -> list[list[TokenIds]]:
    """Batches of exactly `concurrency` prompts; the last is filled up from the start."""
    return [
        [prompts[index % len(prompts)] for index in range(start, start + concurrency)]
        for start in range(0, len(prompts), concurrency)
    ]


def alternate(
    pair: Pair, batches: list[list[TokenIds]], max_new_tokens: int, repeats: int = 1
) -> Iterator[Round]:
    """Warm both servers up, then yield one round per batch and repeat."""
    servers = (pair.plain, pair.eagle3)
    for server in servers:
        server.complete(batches[0], min(WARM_UP_TOKENS, max_new_tokens))
    for repeat in range(repeats):
        for server in servers:
            server.flush_cache()
        for index, batch in enumerate(batches):
            # Going second finds other clocks and caches than going first.
            order = servers[::-1] if (index + repeat) % 2 else servers
            turns = {server: take_turn(server.complete, batch, max_new_tokens) for server in order}
            yield Round(repeat, index, turns[pair.plain], turns[pair.eagle3])
