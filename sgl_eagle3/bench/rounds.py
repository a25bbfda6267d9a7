"""Gives engines the same prompts in turn, so that a noisy machine slows all of them alike."""

import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol

from sgl_eagle3.servers.client import Answer, TokenIds
from sgl_eagle3.servers.sampling import GREEDY, Sampling

MAX_NEW_TOKENS = 128
_WARM_UP_TOKENS = 24
_WAVES = 2  # prompts for each place in flight, so that new ones arrive among running ones


class Engine(Protocol):
    name: str

    def answer(
        self, prompt: TokenIds, max_new_tokens: int, cache_salt: str, sampling: Sampling
    ) -> Answer: ...


@dataclass(frozen=True)
class Request:
    prompt: TokenIds
    max_new_tokens: int = MAX_NEW_TOKENS
    sampling: Sampling = GREEDY

    def capped(self, tokens: int) -> "Request":
        return replace(self, max_new_tokens=min(tokens, self.max_new_tokens))

    def exactly(self, tokens: int) -> "Request":
        return Request(self.prompt, tokens, replace(self.sampling, ignore_eos=True))


@dataclass(frozen=True)
class Load:
    requests: Sequence[Request]
    concurrency: int = 1
    repeats: int = 1

    def thinned(self, most: int) -> "Load":
        """Fewer requests, spread evenly, since a prompt file may be sorted by topic."""
        total, count = len(self.requests), min(most, len(self.requests))
        return replace(self, requests=[self.requests[total * n // count] for n in range(count)])

    @property
    def groups(self) -> list[list[Request]]:
        """The requests of each turn. A short list is filled up from its start."""
        count = len(self.requests)
        wanted = 1 if self.concurrency == 1 else _WAVES * self.concurrency
        turns = max(1, count // wanted)
        total = max(count, self.concurrency)
        edges = [total * turn // turns for turn in range(turns + 1)]
        spans = zip(edges, edges[1:], strict=False)
        return [[self.requests[at % count] for at in range(*span)] for span in spans]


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
    groups = load.groups
    warm_up = [request.capped(_WARM_UP_TOKENS) for request in groups[0][: load.concurrency]]
    for engine in engines:
        send_all(engine, warm_up, load.concurrency, new_salt())
    for repeat in range(load.repeats):
        salt = new_salt()
        for index, group in enumerate(groups):
            # Going second finds other clocks and caches than going first.
            first = (index + repeat) % len(engines)
            for engine in [*engines[first:], *engines[:first]]:
                start = time.perf_counter()
                answers = send_all(engine, group, load.concurrency, salt)
                yield Turn(engine.name, repeat, index, answers, time.perf_counter() - start)


def answer_all(
    engine: Engine, prompts: Sequence[TokenIds], concurrency: int, max_new_tokens: int, salt: str
) -> list[Answer]:
    """Greedy answers."""
    return send_all(engine, [Request(each, max_new_tokens) for each in prompts], concurrency, salt)


def send_all(
    engine: Engine, requests: Sequence[Request], concurrency: int, salt: str
) -> list[Answer]:
    return list(answers_to(engine, requests, concurrency, salt))


def answers_to(
    engine: Engine, requests: Sequence[Request], concurrency: int, salt: str
) -> Iterator[Answer]:
    """Keeps `concurrency` requests in flight until they run out."""

    def send(request: Request) -> Answer:
        return engine.answer(request.prompt, request.max_new_tokens, salt, request.sampling)

    pool = ThreadPoolExecutor(concurrency)
    try:
        yield from pool.map(send, requests)
    finally:  # Ctrl-C must not wait for the answers
        pool.shutdown(wait=False, cancel_futures=True)


def new_salt() -> str:
    """Starts from an empty prefix cache, without flushing that of a server that others use."""
    return uuid.uuid4().hex
