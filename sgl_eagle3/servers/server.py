"""One `sglang.launch_server` on loopback, in a process group that ends with the `with` block."""

import contextlib
import importlib.util
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import httpx

from sgl_eagle3.errors import UserError
from sgl_eagle3.launch.options import options_of, without_secrets
from sgl_eagle3.servers.client import Client
from sgl_eagle3.servers.connection import loopback

LAUNCH_TIMEOUT_SECONDS = 1800
_POLL_SECONDS = 0.1

# Why a server died, in a log that is mostly other things.
_CAUSE = re.compile(
    r"""
      error\[[\w-]+\]:.*(?:\n\ \ .*)*                # one of our findings, with its details
    | ^[\w.]*(?:Error|Exception)(?::\ .*)?$          # the last line of a traceback
    | ^[\w. -]+:\ error:\ .*                         # a flag that argparse refused
    """,
    re.MULTILINE | re.VERBOSE,
)
_CAUSES_SHOWN = 3
_TAIL_LINES = 8
_LINE_LIMIT = 400  # SGLang logs all its arguments on one line


class Process(Protocol):
    """The leader of a process group."""

    pid: int

    def poll(self) -> int | None: ...

    def wait(self) -> int: ...


# Starts SGLang, given its flags, extra variables and the file for its output.
Spawn = Callable[[Sequence[str], Mapping[str, str], Path], Process]


def spawn_sglang(flags: Sequence[str], env: Mapping[str, str], log_path: Path) -> Process:
    if importlib.util.find_spec("sglang") is None:
        raise ModuleNotFoundError("No module named 'sglang'", name="sglang")
    return spawn_group([sys.executable, "-m", "sglang.launch_server", *flags], env, log_path)


def spawn_group(command: Sequence[str], env: Mapping[str, str], log_path: Path) -> Process:
    with log_path.open("ab") as log:
        return subprocess.Popen(
            command,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def kill_group(leader: int) -> None:
    # Nothing needs saving, and a graceful stop waits for the requests in flight.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


class ServerFailed(UserError):
    """A server exited or hung. `status` is None if it was still running."""

    def __init__(self, server: "Server", what_happened: str) -> None:
        self.status, self.log = server.process.poll(), server.log
        remedy = f"correct the cause above; the whole log is {server.log_path}"
        self.cause = cause_of_exit(without_secrets(self.log, options_of(server.flags)))
        if "memory" in self.cause.lower():
            remedy = f"cap the KV cache with --max-total-tokens, or {remedy}"
        super().__init__(f"the {server.name} server {what_happened}:\n{self.cause}", remedy)


class Server(Client):
    def __init__(
        self,
        name: str,
        port: int,
        process: Process,
        log_path: Path,
        flags: Sequence[str],
        key: str | None,
    ) -> None:
        super().__init__(name, loopback(port), key)
        self.port, self.process, self.key = port, process, key
        self.log_path, self.flags = log_path, flags

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def explain_silence(self, error: httpx.TransportError) -> UserError:
        return ServerFailed(self, f"stopped answering ({error})")


@contextlib.contextmanager
def start_server(
    name: str,
    flags: Sequence[str],
    log_path: Path,
    env: Mapping[str, str] | None = None,
    spawn: Spawn = spawn_sglang,
    key: str | None = None,
) -> Iterator[Server]:
    """Start a server without waiting for it, so that several can load at once."""
    with contextlib.ExitStack() as cleanup:
        port = cleanup.enter_context(reserved_port())
        log_path.touch(0o600)  # a server may log its requests
        log_path.write_bytes(b"")
        env = {"SGL_EAGLE3_RECORD": "", **(env or {})}  # our own requests are nobody's traffic
        process = spawn([*flags, "--host", "127.0.0.1", "--port", str(port)], env, log_path)
        cleanup.callback(process.wait)
        cleanup.callback(kill_group, process.pid)
        yield cleanup.enter_context(
            contextlib.closing(Server(name, port, process, log_path, flags, key))
        )


def wait_until_ready(*servers: Server, timeout: float = LAUNCH_TIMEOUT_SECONDS) -> None:
    """Return once all have warmed up; raise as soon as any has exited."""
    deadline = time.monotonic() + timeout
    starting = list(servers)
    while starting := [server for server in starting if not server.is_ready()]:
        for server in servers:
            if (status := server.process.poll()) is not None:
                raise ServerFailed(server, f"exited with status {status} while starting")
        if time.monotonic() > deadline:
            raise ServerFailed(starting[0], f"was not ready after {timeout:g} s")
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def signals_unwind() -> Iterator[None]:
    """By default these signals end Python on the spot, which would leave servers running."""

    def unwind(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    with contextlib.ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # leaves `nohup` in force
                restore.callback(signal.signal, number, signal.signal(number, unwind))
        yield


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    # SGLang binds minutes later. A socket that is bound but not listening keeps the port from
    # being handed out again, and SO_REUSEADDR lets the server bind beside it.
    with socket.socket() as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        yield placeholder.getsockname()[1]


def cause_of_exit(log: str) -> str:
    """The last few distinct errors, since one often sets off others; failing that, the tail."""
    causes = list(dict.fromkeys(_CAUSE.findall(log)))[-_CAUSES_SHOWN:]
    lines = "\n".join(causes).splitlines() or log.splitlines()[-_TAIL_LINES:]
    return "\n".join(f"  {line[:_LINE_LIMIT]}" for line in lines or ["(its log is empty)"])
