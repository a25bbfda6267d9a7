"""The served target as the teacher. One call is in flight at a time, and users come first."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch

from sgl_eagle3.samples import Sample, TokenIds, passes, states_of
from sgl_eagle3.servers.admin import MOST_TEXTS, AdminClient
from sgl_eagle3.train.storage import read_shard, write_shard

_TOKENS_AT_ONCE = 1024  # users' steps wait for a prefill of this size
_SHARE_OF_A_BUSY_SERVER = 0.25
_SHARD_BYTES = 128 << 20


class ServedTeacher:
    def __init__(self, server: AdminClient, folder: Path) -> None:
        self._server, self._shard = server, folder / ".states.safetensors"

    def answer(self, prompts: list[TokenIds], max_new_tokens: int) -> list[Sample]:
        reply = self._server.act("answer", input_ids=prompts, max_new_tokens=max_new_tokens)
        return [
            Sample(torch.tensor(prompt + answer), None, len(prompt))
            for prompt, answer in zip(prompts, reply["output_ids"], strict=True)
        ]

    def read(self, texts: Sequence[Sample], until: float, most_bytes: float) -> list[Sample]:
        """The first of `texts` with their states: as many as the time and the disk allow."""
        stored: list[Sample] = []
        waiting: list[Sample] = []
        for some in _calls(texts):
            waiting += self._with_states(some)
            most_bytes -= size_of(waiting[-len(some) :])
            if size_of(waiting) > _SHARD_BYTES:
                stored, waiting = stored + self._on_disk(waiting), []
            if time.monotonic() > until or most_bytes <= 0:
                break
        return stored + waiting

    def _with_states(self, texts: list[Sample]) -> list[Sample]:
        started = time.monotonic()
        stored, is_busy = self._server.hidden_states([text.tokens[:-1].tolist() for text in texts])
        if is_busy:
            time.sleep((time.monotonic() - started) * (1 / _SHARE_OF_A_BUSY_SERVER - 1))
        states = safetensors.torch.load(stored)
        return [replace(text, states=states[str(index)]) for index, text in enumerate(texts)]

    def _on_disk(self, samples: list[Sample]) -> list[Sample]:
        """Mapped and then unlinked, so that users' text does not outlive this process."""
        try:
            write_shard(self._shard, samples, keep_states=True)
            return read_shard(self._shard)
        finally:
            self._shard.unlink(missing_ok=True)


def _calls(texts: Sequence[Sample]) -> Iterator[list[Sample]]:
    for some in passes(texts, _TOKENS_AT_ONCE):
        yield from (some[at : at + MOST_TEXTS] for at in range(0, len(some), MOST_TEXTS))


def size_of(samples: Sequence[Sample]) -> int:
    return sum(states_of(sample).nbytes for sample in samples)
