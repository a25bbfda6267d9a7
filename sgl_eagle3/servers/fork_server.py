"""Imports SGLang once, then forks a real `sglang.launch_server` for each launch.

A launch then takes seconds instead of minutes, at a price. Whatever is read at import (variables,
the platform and its modules) is fixed for the fork server's life. And SGLang's own children are
forked too, so a plugin that cannot load or be pickled in a fresh process goes unnoticed.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from sgl_eagle3.servers.server import Process, Spawn, kill_group, spawn_sglang

SGLANG_MODULES = (
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.layers.attention.triton_backend",
    "sglang.srt.managers.detokenizer_manager",
    "sglang.srt.managers.scheduler",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.model_executor.model_runner",
    "sglang.srt.models.registry",
    "sglang.srt.speculative.eagle_worker_v2",
)
# These libraries start threads on import, and a thread does not survive a fork.
_NO_THREADS_ON_IMPORT = {
    "OPENBLAS_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}
# An accelerator's driver, once touched by an import, does not survive a fork either.
_ACCELERATORS = ("nvidiactl", "kfd", "dri", "dxg", "accel", "davinci0", "mtgpu.0")


class ForkServerEnded(RuntimeError):
    pass


def has_accelerator() -> bool:
    return any(Path("/dev", node).exists() for node in _ACCELERATORS)


@contextlib.contextmanager
def quickest_spawn() -> Iterator[Spawn]:
    """Forks where that is safe, which spares each server its three imports of SGLang."""
    if sys.platform != "linux" or has_accelerator():
        yield spawn_sglang
        return
    with contextlib.closing(ForkServer({}, output=subprocess.DEVNULL)) as forks:

        def spawn(flags: Sequence[str], env: Mapping[str, str], log_path: Path) -> Process:
            try:
                return forks.spawn(flags, env, log_path)
            except ForkServerEnded:  # an ordinary launch works, or its log says why not
                return spawn_sglang(flags, env, log_path)

        yield spawn


class ForkServer:
    """The caller's end. Preloading starts at once, in the background; the first launch waits."""

    def __init__(
        self,
        env: Mapping[str, str],
        main_module: str = "sglang.launch_server",
        preload: Sequence[str] = SGLANG_MODULES,
        output: int | None = None,
    ) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno()), main_module, *preload],
                env={**os.environ, "PYTHONUNBUFFERED": "1", **_NO_THREADS_ON_IMPORT, **env},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # outlives a Ctrl-C, to end the launches
            )
        self._has_answered = False

    def spawn(self, flags: Sequence[str], env: Mapping[str, str], log_path: Path) -> "Forked":
        return Forked(self, self.ask("spawn", list(flags), dict(env), str(log_path)))

    def ask(self, *request: Any) -> Any:
        try:
            self._connection.send(request)
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._process.wait()
            raise ForkServerEnded(f"the fork server exited with {status}") from None
        self._has_answered = True
        return answer

    def close(self) -> None:
        self._connection.close()
        if not self._has_answered:  # still importing, and so deaf to the closed connection
            self._process.kill()
        self._process.wait()


class Forked:
    """One launch. Only its parent, the fork server, can learn its exit status."""

    def __init__(self, parent: ForkServer, pid: int) -> None:
        self._parent = parent
        self.pid = pid

    def poll(self) -> int | None:
        return self._parent.ask("poll", self.pid)

    def wait(self) -> int:
        while (status := self.poll()) is None:
            time.sleep(0.01)
        return status


def _preload(modules: Sequence[str]) -> None:
    for name in modules:
        importlib.import_module(name)
    threads = [path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm")]
    if len(threads) > 1:
        sys.exit(f"preloading started threads, so forking is unsafe: {threads}")
    gc.freeze()  # a collection in a child would copy every preloaded page
    gc.unfreeze = lambda: None  # which SGLang calls after each graph capture


def _serve(connection: Connection) -> list[Any] | None:
    """Answer requests. Returns the launch in a forked child, and None once the caller is gone."""
    statuses: dict[int, int | None] = {}
    try:
        while True:
            verb, *arguments = connection.recv()
            if verb == "spawn":
                if (pid := os.fork()) == 0:
                    os.setsid()
                    return arguments
                statuses[pid] = None
                while os.getpgid(pid) != pid:  # the caller may kill the group straight away
                    time.sleep(0.001)
                connection.send(pid)
            else:
                [pid] = arguments
                if statuses[pid] is None and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    statuses[pid] = os.waitstatus_to_exitcode(ended[1])
                connection.send(statuses[pid])
    except (EOFError, ConnectionError):
        for pid, status in statuses.items():
            if status is None:
                kill_group(pid)
        return None


def _become(main_module: str, flags: list[str], env: dict[str, str], log_path: str) -> None:
    with open(log_path, "ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.environ.update(env)
    # SGLang asks for "spawn", under which each of its processes would import everything again.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda method, force=False: None
    sys.argv[1:] = flags
    runpy.run_module(main_module, run_name="__main__", alter_sys=True)


def _main(descriptor: str, main_module: str, *preload: str) -> None:
    _preload(preload)
    with Connection(int(descriptor)) as connection:
        launch = _serve(connection)
    if launch is not None:
        _become(main_module, *launch)


if __name__ == "__main__":
    _main(*sys.argv[1:])
