"""Real SGLang servers for tests, and for scripts that have `test/` on their path.

with Launcher(log_folder) as launch:
    with launch("--model-path", model) as server:
        server.generate(input_ids=[1, 2], sampling_params={"max_new_tokens": 4})
    failure = launch.failing("--model-path", model, "--no-such-flag")
    assert failure.status == 2 and "--no-such-flag" in failure.log
"""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from sgl_eagle3.servers.fork_server import SGLANG_MODULES, ForkServer
from sgl_eagle3.servers.server import (
    Process,
    Server,
    ServerFailed,
    spawn_sglang,
    start_server,
    wait_until_ready,
)

_LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}
_LAUNCH_TIMEOUT_SECONDS = 300
_PRELOAD = (*SGLANG_MODULES, "support.preload")


class Launcher:
    """`env` applies to every launch, and is the place for variables that are read at import."""

    def __init__(self, log_folder: str | Path, env: Mapping[str, str] | None = None) -> None:
        self._log_folder = Path(log_folder)
        self._log_folder.mkdir(parents=True, exist_ok=True)
        # For GPT-OSS, SGLang would try to download OpenAI's vocabulary.
        no_download = {"TIKTOKEN_ENCODINGS_BASE": str(log_folder)}
        self._env = {**_LOOPBACK_ONLY, **no_download, **(env or {})}
        paths = [
            self._env.get("PYTHONPATH", os.environ.get("PYTHONPATH")),
            Path(__file__).parents[1],
        ]
        self._env["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        self._numbers = itertools.count(1)
        self._fork_server: ForkServer | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._fork_server:
            self._fork_server.close()

    def started(
        self, *flags: object, env: Mapping[str, str] | None = None, cold: bool = False
    ) -> contextlib.AbstractContextManager[Server]:
        """A server that may still be loading. With `cold`, it imports SGLang for itself."""
        name = f"launch-{next(self._numbers)}"
        return start_server(
            name,
            [str(flag) for flag in flags],
            self._log_folder / f"{name}.log",
            {**self._env, **(env or {})},
            spawn_sglang if cold else self.fork,
        )

    @contextlib.contextmanager
    def __call__(
        self, *flags: object, within: float = _LAUNCH_TIMEOUT_SECONDS, **how: Any
    ) -> Iterator[Server]:
        """A ready server."""
        with self.started(*flags, **how) as server:
            wait_until_ready(server, timeout=within)
            yield server

    def failing(self, *flags: object, **how: Any) -> ServerFailed:
        """A launch that must exit before it is ready. The result has `status` and `log`."""
        try:
            with self(*flags, **how) as server:
                raise AssertionError(f"the launch succeeded; its log is {server.log_path}")
        except ServerFailed as failure:
            if failure.status is None:
                raise
            return failure

    def fork(self, flags: Sequence[str], env: Mapping[str, str], log_path: Path) -> Process:
        """A `Spawn` for the product's launchers."""
        self._fork_server = self._fork_server or ForkServer(self._env, preload=_PRELOAD)
        return self._fork_server.spawn(flags, env, log_path)
