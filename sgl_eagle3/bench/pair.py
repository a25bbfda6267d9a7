"""A plain server and an EAGLE3 server for the same target, running side by side."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from sgl_eagle3.bench.flags import server_flags
from sgl_eagle3.bench.server import (
    Server,
    ServerFailed,
    Spawn,
    signals_unwind,
    spawn_sglang,
    start_server,
    wait_until_ready,
)
from sgl_eagle3.check.findings import Finding
from sgl_eagle3.errors import UserError


@dataclass(frozen=True)
class Pair:
    plain: Server
    eagle3: Server

    def wait_until_ready(self) -> None:
        wait_until_ready(self.plain, self.eagle3)
        self.speculation()

    def speculation(self) -> dict[str, Any]:
        """The EAGLE3 server's mode and findings. Raises if it has fallen back to plain decoding."""
        # Without the plugin (SGL_EAGLE3=0) the key is absent, and SGLang's own worker drafts.
        state = self.eagle3.info()["internal_states"][0].get("eagle3") or {"mode": "stock"}
        findings = state.get("findings", [])
        if state["mode"] == "plain":
            raise UserError(
                "\n".join(
                    ["the EAGLE3 server fell back to plain decoding, so it has no figures"]
                    + [describe_finding(finding) for finding in findings]
                ),
                "resolve the findings above; `sgl-eagle3 check TARGET HEAD` repeats the check",
            )
        return {"mode": state["mode"], "findings": findings}


def describe_finding(finding: dict[str, Any]) -> str:
    return Finding(**{field.name: finding[field.name] for field in fields(Finding)}).render()


@contextlib.contextmanager
def start_pair(
    target: str, head: str, launch_flags: Sequence[str] = (), spawn: Spawn = spawn_sglang
) -> Iterator[Pair]:
    """Start both servers at once; `Pair.wait_until_ready` waits for them."""
    plain_flags, eagle3_flags = server_flags(target, head, launch_flags)
    with (
        signals_unwind(),
        _log_folder() as logs,
        start_server("plain", plain_flags, logs / "plain.log", spawn=spawn) as plain,
        start_server("EAGLE3", eagle3_flags, logs / "eagle3.log", spawn=spawn) as eagle3,
    ):
        yield Pair(plain, eagle3)


@contextlib.contextmanager
def _log_folder() -> Iterator[Path]:
    """A temporary folder that stays only when an error message points into it."""
    folder = Path(tempfile.mkdtemp(prefix="sgl-eagle3-"))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            yield folder
        except ServerFailed:
            cleanup.pop_all()
            raise
