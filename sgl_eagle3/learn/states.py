"""Reads hidden states from the servers: only what the head's window needs, and each just once."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.samples import Sample
from sgl_eagle3.servers.connection import (
    MOST_TEXTS,
    MOST_TOKENS,
    AdminClient,
    Overloaded,
    Unreachable,
)
from sgl_eagle3.servers.fleet import Late, ask_all

_BLOCK = 16  # tokens; texts share the states of whole blocks
_FIRST_CALL_TOKENS = 256
# Users' steps wait for a call's prefill, so calls are sized to take about this long.
_BUSY_CALL_SECONDS, _IDLE_CALL_SECONDS = 0.25, 1.0
_SHARE_OF_A_BUSY_SERVER = 0.25
RETRY_SECONDS = 1


class _Read(NamedTuple):
    number: int  # of the text
    blocks: list[int]  # from the text's start, each named by all the tokens up to its end
    first_needed: int
    first_missing: int


class StateReader:
    """Each server has one call in flight at a time, and its users come first."""

    def __init__(
        self,
        servers: Iterable[AdminClient],
        plan: Plan,
        folder: Path | None,  # without one, the states stay in memory
        on_progress: Callable[[int, int], None],  # texts that were read, and that are wanted
    ) -> None:
        self._servers, self._folder, self._on_progress = list(servers), folder, on_progress
        self._reach = plan.window and plan.window * plan.layers
        self._blocks: dict[int, Tensor] = {}
        self.tokens = self.bytes = 0  # that were read

    def read(self, texts: Sequence[Sample], until: float, most_bytes: float) -> dict[int, Sample]:
        """The first of `texts`, by number, cut to what drafts see and with those states."""
        waiting, found = deque(range(len(texts))), dict[int, Sample]()

        def read_from(server: AdminClient) -> None:
            tokens, at_once = _FIRST_CALL_TOKENS, MOST_TEXTS
            while self.bytes < most_bytes and time.monotonic() < until:
                if not (reads := self._take(texts, waiting, tokens, at_once)):
                    return
                started = time.monotonic()
                try:
                    is_busy = self._call(server, [texts[each.number] for each in reads], reads)
                except (Overloaded, Unreachable) as error:
                    waiting.extendleft(each.number for each in reversed(reads))
                    if isinstance(error, Unreachable):
                        raise
                    at_once = max(1, len(reads) // 2)  # each text takes a place in the queue
                    time.sleep(RETRY_SECONDS)
                    continue
                found.update({each.number: self._cut(texts[each.number], each) for each in reads})
                self._on_progress(len(found), len(texts))
                seconds = time.monotonic() - started
                growth = min(2, (_BUSY_CALL_SECONDS if is_busy else _IDLE_CALL_SECONDS) / seconds)
                tokens = min(MOST_TOKENS, max(_BLOCK, int(tokens * growth)))
                time.sleep(is_busy * seconds * (1 / _SHARE_OF_A_BUSY_SERVER - 1))

        on_each_server(self._servers, read_from, until)
        return dict(sorted(found.copy().items()))

    def _take(
        self, texts: Sequence[Sample], waiting: deque[int], tokens: int, at_once: int
    ) -> list[_Read]:
        reads: list[_Read] = []
        while len(reads) < at_once:
            try:
                number = waiting.popleft()
            except IndexError:
                break
            read = self._plan(number, texts[number])
            tokens -= len(texts[number].tokens) - read.first_missing * _BLOCK
            if reads and tokens < 0:
                waiting.appendleft(number)
                break
            reads.append(read)
        return reads

    def _plan(self, number: int, text: Sample) -> _Read:
        parts = (tuple(part.tolist()) for part in text.tokens[:-1].split(_BLOCK))
        _, *blocks = itertools.accumulate(parts, lambda name, part: hash((name, part)), initial=0)
        needed = max(0, text.prompt_length - self._reach) // _BLOCK if self._reach else 0
        missing = (at for at in range(needed, len(blocks)) if blocks[at] not in self._blocks)
        return _Read(number, blocks, needed, next(missing, len(blocks) - 1))

    def _call(self, server: AdminClient, texts: list[Sample], reads: list[_Read]) -> bool:
        starts = [each.first_missing * _BLOCK for each in reads]
        reply, is_busy = server.hidden_states([text.tokens[:-1].tolist() for text in texts], starts)
        states = self._kept(reply)
        for index, read in enumerate(reads):
            names = read.blocks[read.first_missing :]
            self._blocks.update(zip(names, states[str(index)].split(_BLOCK), strict=True))
        self.tokens += sum(map(len, states.values()))
        self.bytes += len(reply)
        return is_busy

    def _kept(self, reply: bytes) -> dict[str, Tensor]:
        """Mapped and then unlinked, so that no trace of users' text outlives the round."""
        if self._folder is None:
            return safetensors.torch.load(reply)
        path = self._folder / f"states-{threading.get_ident()}"
        try:
            path.write_bytes(reply)
            return safetensors.torch.load_file(path)
        finally:
            path.unlink(missing_ok=True)

    def _cut(self, text: Sample, read: _Read) -> Sample:
        """Positions then count from the cut, which rotary attention cannot tell."""
        start = read.first_needed * _BLOCK
        states = tuple(self._blocks[name] for name in read.blocks[read.first_needed :])
        return Sample(text.tokens[start:], states, text.prompt_length - start)


def on_each_server(
    servers: Sequence[AdminClient], job: Callable[[AdminClient], None], until: float
) -> None:
    """A job that is late is left behind, and a server may go away unless they all do."""
    _, failures = ask_all(servers, job, until - time.monotonic())
    errors = [error for error in failures.values() if not isinstance(error, Late)]
    for error in errors:
        if not isinstance(error, Unreachable) or len(errors) == len(servers):
            raise error
