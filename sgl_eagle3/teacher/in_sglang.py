"""The target in an SGLang server, at any tensor-parallel size."""

import contextlib
import ctypes
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from torch import Tensor

from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import Refusal
from sgl_eagle3.launch.options import find_flag
from sgl_eagle3.samples import READ_TOKENS, SHORTEST_CUT, GoOn, Sample, TokenIds, passes, to_the_end
from sgl_eagle3.servers.client import Client
from sgl_eagle3.servers.connection import ADMIN_KEY_VARIABLE, MOST_TEXTS
from sgl_eagle3.servers.flags import SPECULATIVE_PREFIXES, flag_values, target_flags
from sgl_eagle3.servers.server import Server, Spawn, signals_unwind, start_server, wait_until_ready
from sgl_eagle3.teacher.trainer import Trainer, is_alive

# Each text is read whole, so a cache gains nothing; and prefill graphs might leave out the taps.
_TEACHER_FLAGS = ("--disable-radix-cache", "--cuda-graph-backend-prefill", "disabled")
# Under torchrun, the server's ranks would otherwise wait at the trainer's rendezvous.
_OWN_RENDEZVOUS = {"TORCHELASTIC_USE_AGENT_STORE": "False"}
# One rank writes the states of all texts to one file, in their order.
_UNRECORDED = ("--pp", "--dp", "--attn-dp", "--enable-dp", "--nnodes")
_EXIT_SECONDS = 60
_IN_FLIGHT = 512  # each takes a socket, and 1,024 open files is a common limit


@contextlib.contextmanager
def teacher_server(
    target: Path, taps: tuple[int, ...], launch_flags: Sequence[str], log: Path, spawn: Spawn
) -> Iterator[Server]:
    """Leaves only once the server's processes have given their memory back."""
    kept = [word for word in launch_flags if not _streams_increments(word)]
    flags = [*target_flags(str(target), kept), *_TEACHER_FLAGS]
    key, *_ = flag_values(flags).get("--admin-api-key") or [secrets.token_hex()]
    env = Trainer(os.getpid(), taps).environment() | _OWN_RENDEZVOUS | {ADMIN_KEY_VARIABLE: key}
    with signals_unwind(), start_server("target", flags, log, env, spawn, key) as server:
        wait_until_ready(server)
        _require_routes(server)
        processes = psutil.Process(server.process.pid).children(recursive=True)
        yield server
    deadline = time.monotonic() + _EXIT_SECONDS
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)


def require_recordable(launch_flags: Sequence[str]) -> None:
    given = flag_values(launch_flags).keys()
    if flag := next((name for name in given if name.startswith(_UNRECORDED)), None):
        raise UserError(
            f"hidden states cannot be recorded with {sanitized(flag)}",
            "leave it out, and spread the target with --tp-size",
        )
    if given & {"--lora-paths", "--enable-lora"}:
        raise UserError(
            "no LoRA adapter is applied here, since the target answers without one",
            "leave its flags out, or merge the adapter into the target",
        )
    for word in launch_flags:
        if word.startswith(SPECULATIVE_PREFIXES) and "revision" not in word:
            raise UserError(
                f"{sanitized(word)} has no effect here, since the target runs without a head",
                "leave it out; --steps sets the number of drafts",
            )


def _streams_increments(word: str) -> bool:
    """The teacher takes each update of a stream for the whole answer so far."""
    flag = find_flag(word) if word.startswith("--") else None
    return flag is not None and flag.name == "--incremental-streaming-output"


def _require_routes(server: Server) -> None:
    try:
        server.request("/eagle3/status")
    except UserError:
        raise UserError(
            "the SGLang server gives no hidden states",
            "unset SGL_EAGLE3 and SGLANG_PLUGINS, which keep the plugin out of it; if its log "
            "says that the tier `trainer` is off, use --engine transformers",
        ) from None


class SglangTeacher:
    def __init__(self, client: Client) -> None:
        self._client = client

    def answer(
        self, prompts: list[TokenIds], max_new_tokens: int, go_on: GoOn = to_the_end
    ) -> list[Sample]:
        """Decoding runs in graphs, which record nothing. `read` is a second, much shorter pass."""
        abandoned = threading.Event()

        def answer_one(prompt: TokenIds) -> Sample:
            answer: TokenIds = []
            # The server drops a request whose stream is closed.
            for update in self._client.stream(prompt, max_new_tokens, SHORTEST_CUT):
                is_wanted = go_on(len(update.token_ids) - len(answer))
                answer = update.token_ids
                if abandoned.is_set() or (not is_wanted and len(answer) >= SHORTEST_CUT):
                    break
            return Sample(torch.tensor(prompt + answer), None, len(prompt))

        pool = ThreadPoolExecutor(_IN_FLIGHT)
        try:
            return list(pool.map(answer_one, prompts))
        finally:
            abandoned.set()  # by Ctrl-C or a refusal, which should not wait for the others
            pool.shutdown(wait=False, cancel_futures=True)

    def read(self, texts: list[Tensor]) -> list[Tensor]:
        """A few at a time, since the server holds their states in host memory."""
        states: list[Tensor] = []
        for some in passes((Sample(text, None, len(text)) for text in texts), READ_TOKENS):
            for first in range(0, len(some), MOST_TEXTS):
                states += self._read([each.tokens.tolist() for each in some[first:][:MOST_TEXTS]])
        return states

    def _read(self, texts: list[TokenIds]) -> list[Tensor]:
        """Through a file in memory that has no name, and so outlives no process."""
        # Conda's Python lacks os.memfd_create.
        with open(ctypes.CDLL(None).memfd_create(b"states", 0), "rb") as file:
            path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            try:
                self._client.request("/eagle3/hidden_states", {"input_ids": texts, "into": path})
            except Refusal as refused:  # to its user, this server is part of the command
                raise UserError(refused.findings[0].message, refused.findings[0].remedy) from None
            count = os.path.getsize(path) // torch.bfloat16.itemsize
            states = torch.from_file(path, size=count, dtype=torch.bfloat16)
        lengths = list(map(len, texts))
        return list(states.view(sum(lengths), -1).split(lengths))
