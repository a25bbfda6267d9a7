"""The folder of learned heads: head-0001, head-0002 and so on, and a link to the one to keep."""

import contextlib
import fcntl
import functools
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgl_eagle3.checkpoint.export import clear_scratch_folders, scratch_folder
from sgl_eagle3.checkpoint.source import CONFIG
from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.servers.connection import AdminClient, Unreachable
from sgl_eagle3.traffic.segments import segments_in

Report = dict[str, Any]  # of one replica

CURRENT = "current"
REJECTED = ("rolled_back", "withdrawn")
_NUMBERED = re.compile(r"head-(\d+)")
_RECORDING, _RECORDING_FORMAT = ".recording.json", {"format": "sgl-eagle3-expiry", "version": "1"}


class HeadFolder:
    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self.scratch = path, scratch
        self._id_of = functools.cache(lambda head: identify(head).id)

    def next_head(self) -> Path:
        return self.path / f"head-{1 + max(map(_number, self.path.iterdir()), default=0):04}"

    def update_link(self, replicas: list[Report]) -> None:
        """Only to a head that has passed, and back only from one that was rejected."""
        linked = (self.path / CURRENT).resolve()
        heads = list(_passed_heads(replicas))
        if (linked / CONFIG).exists() and not self._is_rejected(linked, replicas):
            heads.insert(0, linked)
        if (newest := max(heads, key=self._age, default=linked)) != linked:
            link = self.scratch / CURRENT
            link.symlink_to(newest.name if newest.parent == self.path.resolve() else newest)
            link.replace(self.path / CURRENT)

    def remember_recording(self, report: Report) -> None:
        recording = report.get("recording") or {}
        if seconds := recording.get("most_seconds"):
            values = _RECORDING_FORMAT | {"folder": recording["folder"], "most_seconds": seconds}
            (self.scratch / _RECORDING).write_text(json.dumps(values))
            (self.scratch / _RECORDING).replace(self.path / _RECORDING)

    def _is_rejected(self, head: Path, replicas: list[Report]) -> bool:
        verdicts = (each for report in replicas for each in report.get("trials", {}).items())
        return any(verdict in REJECTED and name == self._id_of(head) for name, verdict in verdicts)

    def _age(self, head: Path) -> tuple[int, float]:
        """Every learned head is newer than a head from elsewhere."""
        is_ours = head.parent == self.path.resolve()
        return _number(head) if is_ours else 0, (head / CONFIG).stat().st_mtime


def _number(head: Path) -> int:
    return int(match[1]) if (match := _NUMBERED.fullmatch(head.name)) else 0


def _passed_heads(replicas: list[Report]) -> Iterator[Path]:
    """The head of the launch line has no trial, and is the operator's own choice."""
    report = replicas[0]
    served, previous = report.get("head") or {}, report.get("previous_head") or {}
    is_settled = all(not each.get("on_trial") and each.get("head") == served for each in replicas)
    has_passed = report.get("trials", {}).get(previous.get("id")) == "passed"
    for head, counts in ((served, is_settled), (previous, has_passed)):
        if counts and head.get("path") and Path(head["path"], CONFIG).exists():
            yield Path(head["path"])


def look_and_prune(server: AdminClient, heads: Path) -> list[Report]:
    """A server that is down, or no longer records, does not delete what has expired."""
    try:
        replicas = server.replicas_for_admin()
    except Unreachable:
        _prune_recording(heads)
        raise
    if not replicas[0].get("recording"):
        _prune_recording(heads)
    return replicas


def _prune_recording(heads: Path) -> None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        known = json.loads((heads / _RECORDING).read_bytes())
        for created, segment in segments_in(Path(known["folder"])):
            if created < time.time() - known["most_seconds"]:
                segment.unlink(missing_ok=True)


@contextlib.contextmanager
def open_head_folder(path: Path) -> Iterator[HeadFolder]:
    current = path / CURRENT
    if (path / CONFIG).exists() or (current.exists() and not current.is_symlink()):
        raise UserError(f"{sanitized(path)} holds a model", "choose a folder of its own for --out")
    path.mkdir(0o700, parents=True, exist_ok=True)
    with (path / ".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another `learn` is using {sanitized(path)}", "wait for it") from None
        clear_scratch_folders(path)
        with scratch_folder(path) as scratch:
            yield HeadFolder(path, scratch)
