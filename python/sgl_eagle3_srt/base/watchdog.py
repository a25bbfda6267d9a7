"""Ends every rank, on every node, when one cannot go on during start-up.

A rank may be blocked in a device collective for good, so threads listen on its behalf. Each peer
sends one message: its last words, or nothing when it has started. A dead peer's socket closes.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from sgl_eagle3_srt.base.reporting import logger

_MESSAGE_BYTES = 1024
_DELIVERY = timedelta(seconds=2)


class StartupWatchdog:
    def __init__(self) -> None:
        self._peers = [rank for rank in range(dist.get_world_size()) if rank != dist.get_rank()]
        self._ending = threading.Lock()
        if self._peers:
            self._group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
        for peer in self._peers:
            threading.Thread(target=self._listen, args=(peer,), daemon=True).start()

    def release(self) -> None:
        """This rank has started; from here on SGLang's own watchdogs apply."""
        self._tell_peers("")
        self._peers = []

    def abort(self, reason: str) -> NoReturn:
        self._end(reason, tell=True)

    @contextlib.contextmanager
    def deadline(self, limit: timedelta, reason: str) -> Iterator[None]:
        timer = threading.Timer(limit.total_seconds(), self.abort, [reason])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _tell_peers(self, text: str) -> None:
        data = bytearray(text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"))
        message = torch.frombuffer(data, dtype=torch.uint8)
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                dist.isend(message, peer, self._group).wait(_DELIVERY)

    def _listen(self, peer: int) -> None:
        message = torch.zeros(_MESSAGE_BYTES, dtype=torch.uint8, device="cpu")
        try:
            dist.recv(message, peer, self._group)
        except RuntimeError:
            self._end(f"rank {peer} died while starting", tell=False)
        if reason := bytes(message.tolist()).rstrip(b"\0").decode(errors="replace"):
            # A peer on this node ends us first, and the log then has the reason once.
            time.sleep(_DELIVERY.total_seconds())
            self._end(reason, tell=False)

    def _end(self, reason: str, tell: bool) -> NoReturn:
        self._ending.acquire()  # never released: the first reason is the true one
        logger.error("sgl-eagle3: the server cannot start: %s", reason)
        if tell:
            self._tell_peers(reason)
        os.kill(os.getppid(), signal.SIGQUIT)  # as SGLang's scheduler does when it fails
        os._exit(1)
