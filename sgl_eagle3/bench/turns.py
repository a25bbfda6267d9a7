"""Gives engines the same prompts in turn, so that a noisy machine slows all of them alike.

SGLang's bench_serving suits one server, and compares no token ids.
"""

import contextlib
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol, TypeVar

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn, track
from rich.text import Text

from sgl_eagle3.servers.client import GREEDY, Answer, Rejected, Sampling, TokenIds

MAX_NEW_TOKENS = 128
_WARM_UP_TOKENS = 24
_WAVES = 2  # prompts for each place in flight, so that new ones arrive among running ones

ORDINARY, LOOPING = "ordinary", "looping"

_PHRASE_TOKENS = 8
_MOST_REPEATED = 0.2  # of an answer's phrases
_SORTING_CONCURRENCY = 16
_SECONDS_BETWEEN_LINES = 10

T = TypeVar("T")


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
    chat: int = 0
    turn: int = 0  # it is sent once its chat's earlier turns are answered

    def send(self, engine: Engine, salt: str) -> Answer:
        return engine.answer(self.prompt, self.max_new_tokens, salt, self.sampling)

    def capped(self, tokens: int) -> "Request":
        return replace(self, max_new_tokens=min(tokens, self.max_new_tokens))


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
        requests = _interleaved(self.requests, wanted)
        return [[requests[at % count] for at in range(*span)] for span in pairwise(edges)]


def _interleaved(requests: Sequence[Request], chats: int) -> list[Request]:
    """So many chats go on side by side, or their turns would only wait for each other."""
    order = {chat: at for at, chat in enumerate(dict.fromkeys(each.chat for each in requests))}
    return sorted(requests, key=lambda each: (order[each.chat] // chats, each.turn, each.chat))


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
        list(_answers(engine, warm_up, load.concurrency, new_salt()))
    for repeat in range(load.repeats):
        salt = new_salt()
        for index, group in enumerate(groups):
            # Going second finds other clocks and caches than going first.
            first = (index + repeat) % len(engines)
            for engine in [*engines[first:], *engines[:first]]:
                start = time.perf_counter()
                answers = list(_answers(engine, group, load.concurrency, salt))
                yield Turn(engine.name, repeat, index, answers, time.perf_counter() - start)


def take_turns(engines: Sequence[Engine], load: Load, description: str) -> dict[str, list[Turn]]:
    """Each engine's turns, by its name."""
    turns: dict[str, list[Turn]] = {engine.name: [] for engine in engines}
    total = len(load.groups) * load.repeats * len(engines)
    for turn in _counted(alternate(engines, load), description, total):
        turns[turn.engine].append(turn)
    return turns


def _answers(
    engine: Engine, requests: Sequence[Request], concurrency: int, salt: str
) -> Iterator[Answer]:
    return _in_flight(lambda request: request.send(engine, salt), requests, concurrency)


def _in_flight(
    send: Callable[[Request], T], requests: Sequence[Request], concurrency: int
) -> Iterator[T]:
    """Keeps `concurrency` requests in flight until they run out."""

    def send_after(earlier: list[Future[T]], request: Request) -> T:
        wait(earlier)
        return send(request)

    pool, futures = ThreadPoolExecutor(concurrency), []
    chats: defaultdict[int, list[tuple[int, Future[T]]]] = defaultdict(list)
    try:
        for request in requests:
            earlier = [future for turn, future in chats[request.chat] if turn < request.turn]
            futures.append(pool.submit(send_after, earlier, request))
            chats[request.chat].append((request.turn, futures[-1]))
        yield from (future.result() for future in futures)
    finally:  # Ctrl-C must not wait for the answers
        pool.shutdown(wait=False, cancel_futures=True)


def new_salt() -> str:
    """Starts from an empty prefix cache, without flushing that of a server that others use."""
    return uuid.uuid4().hex


def loops(answer: TokenIds) -> bool:
    """Any drafter finds an answer too easy that goes round in circles."""
    phrases = list(zip(*(answer[start:] for start in range(_PHRASE_TOKENS)), strict=False))
    return len(phrases) - len(set(phrases)) > _MOST_REPEATED * len(phrases)


def sort_by_answer(
    engine: Engine, requests: Sequence[Request], rejections: list[Rejected] | None = None
) -> dict[str, list[Request]]:
    """The kinds that occur, the ordinary first. A sampled request keeps this answer's length."""
    requests, salt = _interleaved(requests, _SORTING_CONCURRENCY), new_salt()

    def send(request: Request) -> Answer | None:
        try:
            return request.send(engine, salt)
        except Rejected as rejection:
            if rejections is None:
                raise
            rejections.append(rejection)
            return None

    arriving = _in_flight(send, requests, _SORTING_CONCURRENCY)
    answers = list(_counted(arriving, "Answering each prompt once", len(requests)))
    kinds: dict[str, list[Request]] = {ORDINARY: [], LOOPING: []}
    for request, answer in zip(requests, answers, strict=True):
        if answer is None:
            continue
        if answer.is_sampled:
            # A server that happened to draw longer answers would spread its prefills further.
            endless = replace(request.sampling, ignore_eos=True)
            request = replace(request, max_new_tokens=len(answer.token_ids), sampling=endless)
        kinds[LOOPING if loops(answer.token_ids) else ORDINARY].append(request)
    return {kind: members for kind, members in kinds.items() if members}


def announce(text: str) -> None:
    Console(stderr=True).print(Text(text), soft_wrap=True)


@contextlib.contextmanager
def waiting_for(names: Sequence[str]) -> Iterator[None]:
    announce(f"Starting {', '.join(names)}. This can take a few minutes.")
    console, columns = Console(stderr=True), (SpinnerColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        progress.add_task("", total=None)
        yield


def _counted(steps: Iterable[T], description: str, total: int) -> Iterator[T]:
    """A bar on a terminal. A pipe or a log, which shows none, gets a line now and then."""
    console = Console(stderr=True)
    if console.is_interactive:
        # Drawing during a turn would take CPU time from it.
        yield from track(
            steps, description, total, console=console, auto_refresh=False, transient=True
        )
        return
    announce(f"{description}.")
    last = time.monotonic()
    for done, step in enumerate(steps, start=1):
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            announce(f"  {done} of {total}")
            last = time.monotonic()
        yield step
