"""Ends every rank, on every node, when one cannot go on during start-up.

A rank may be blocked in a device collective for good, so threads listen on its behalf. A dead
peer's socket closes.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from typing import Literal, NoReturn

import torch
import torch.distributed as dist

from sgl_eagle3_srt.base.reporting import logger

# How long a collective or a device may take to answer, once some rank has failed.
PATIENCE_SECONDS = 20.0

_MESSAGE_BYTES = 8192
_TEXT_LIMIT = 600
_DELIVERY = timedelta(seconds=2)
_COLLECTIVES = ("torch.distributed", "torch.cuda", "sglang.srt.distributed")


class StartupWatchdog:
    def __init__(self) -> None:
        self.votes = 0  # that this rank has come through
        self._peers = [rank for rank in range(dist.get_world_size()) if rank != dist.get_rank()]
        self._starting_thread = threading.get_ident()
        self._ending = threading.Lock()
        if self._peers:
            self._group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        for peer in self._peers:
            threading.Thread(target=self._listen, args=(peer,), daemon=True).start()

    def release(self) -> None:
        """This rank has started; from here on SGLang's own watchdogs apply."""
        self._tell_peers("started")
        self._peers = []

    def announce_fault(self, fault: str) -> None:
        """This rank waits in its next vote. Only its peers can tell whether they will get there."""
        self._tell_peers("fault", fault)

    def abort(self, reason: str) -> NoReturn:
        self._end(reason, tell=True)

    @contextlib.contextmanager
    def deadline(self, reason: str) -> Iterator[None]:
        timer = threading.Timer(PATIENCE_SECONDS, self.abort, [reason])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _tell_peers(self, kind: Literal["started", "fault", "end"], text: str = "") -> None:
        data = json.dumps([kind, text[:_TEXT_LIMIT], self.votes]).encode().ljust(_MESSAGE_BYTES)
        message = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                dist.isend(message, peer, self._group).wait(_DELIVERY)

    def _listen(self, peer: int) -> None:
        message = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8, device="cpu")
        while True:
            try:
                dist.recv(message, peer, self._group)
            except RuntimeError:
                self._end(f"rank {peer} died while starting", tell=False)
            kind, text, votes = json.loads(bytes(message.tolist()))
            if kind == "started":
                return
            if kind == "end":
                # A peer on this node ends us first, and the log then has the reason once.
                time.sleep(_DELIVERY.total_seconds())
                self._end(text, tell=False)
            threading.Thread(target=self._end_if_stuck, args=(text, votes), daemon=True).start()

    def _end_if_stuck(self, fault: str, votes: int) -> None:
        """Loading or compiling may take minutes. A collective that the peer has left never ends."""
        last_busy = time.monotonic()
        while self.votes <= votes:
            if not self._waits_in_a_collective():
                last_busy = time.monotonic()
            elif time.monotonic() - last_busy > PATIENCE_SECONDS:
                self.abort(f"{fault}; its peers are stuck in that step")
            time.sleep(0.1)

    def _waits_in_a_collective(self) -> bool:
        stack = traceback.walk_stack(sys._current_frames()[self._starting_thread])
        modules = (frame.f_globals.get("__name__", "") for frame, _ in islice(stack, 2))
        return any(module.startswith(_COLLECTIVES) for module in modules)

    def _end(self, reason: str, tell: bool) -> NoReturn:
        self._ending.acquire()  # never released: the first reason is the true one
        logger.error("sgl-eagle3: the server cannot start: %s", reason)
        if tell:
            self._tell_peers("end", reason)
        if multiprocessing.parent_process():  # a Ray actor's parent is Ray itself
            os.kill(os.getppid(), signal.SIGQUIT)  # as SGLang's scheduler does when it fails
        os._exit(1)
