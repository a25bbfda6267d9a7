"""Reads hidden states from the servers: only what the head's window needs, and each just once."""

import itertools
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from torch import Tensor

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.errors import UserError
from sgl_eagle3.findings import Refusal
from sgl_eagle3.learn.sources import RETRY_SECONDS, Sources
from sgl_eagle3.samples import Sample
from sgl_eagle3.servers.connection import MOST_TEXTS, MOST_TOKENS, AdminClient, Overloaded
from sgl_eagle3.train.timetable import Say

_BLOCK = 16  # tokens; texts share the states of whole blocks
_FIRST_CALL_TOKENS = 256
# Users' steps wait for a call's prefill, so calls are sized to take about this long.
_BUSY_CALL_SECONDS, _IDLE_CALL_SECONDS = 0.25, 1.0
_SHARE_OF_A_BUSY_SERVER = 0.25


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
        say: Say = print,
    ) -> None:
        self._sources, self._folder, self._on_progress = Sources(servers, say), folder, on_progress
        self._reach = plan.window and plan.window * plan.layers
        self._blocks: dict[int, Tensor] = {}
        self.tokens = self.bytes = 0  # that were read

    def read(self, texts: Sequence[Sample], until: float, most_bytes: float) -> dict[int, Sample]:
        """The first of `texts`, by number, cut to what drafts see and with those states."""
        waiting, found = deque(range(len(texts))), dict[int, Sample]()

        def goes_on() -> bool:
            return bool(waiting) and self.bytes < most_bytes and time.monotonic() < until

        def read_from(server: AdminClient) -> None:
            tokens, at_once = _FIRST_CALL_TOKENS, MOST_TEXTS
            while goes_on() and (reads := self._take(texts, waiting, tokens, at_once)):
                started = time.monotonic()
                try:
                    is_busy = self._call(server, [texts[each.number] for each in reads], reads)
                except (UserError, Refusal) as error:
                    waiting.extendleft(each.number for each in reversed(reads))
                    if not isinstance(error, Overloaded):
                        raise
                    at_once = max(1, len(reads) // 2)  # each text takes a place in the queue
                    time.sleep(RETRY_SECONDS)
                    continue
                found.update({each.number: self._cut(texts[each.number], each) for each in reads})
                self._on_progress(len(found), len(texts))
                seconds = time.monotonic() - started
                growth = min(2, (_BUSY_CALL_SECONDS if is_busy else _IDLE_CALL_SECONDS) / seconds)
                tokens = min(MOST_TOKENS, max(_BLOCK, int(tokens * growth)))
                if is_busy:
                    time.sleep(seconds / _SHARE_OF_A_BUSY_SERVER - seconds)

        while goes_on():  # a server may fail, and give its texts back, after the others are done
            self._sources.ask(read_from, until)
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
        """Mapped from a file without a name, so that not even a kill leaves users' text behind."""
        if self._folder is None:
            return safetensors.torch.load(reply)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            file.write(reply)
            file.flush()
            return safetensors.torch.load_file(f"/dev/fd/{file.fileno()}")

    def _cut(self, text: Sample, read: _Read) -> Sample:
        """Positions then count from the cut, which rotary attention cannot tell."""
        start = read.first_needed * _BLOCK
        states = tuple(self._blocks[name] for name in read.blocks[read.first_needed :])
        return Sample(text.tokens[start:], states, text.prompt_length - start)
