"""Where a run keeps what it needs to resume, and where it puts its head."""

import contextlib
import fcntl
import filecmp
import hashlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.weights import weight_files
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.ranks import TrainGroup

_SAMPLES, _SAMPLE_BYTES = 256, 4096
_HEAD_FILES = ("model.safetensors", "config.json")


def digest(*values: Any) -> str:
    """Files are named by all that shapes them, so that a run resumes only its own."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def fingerprint(model: Path) -> str:
    """Of a model's settings and a sample of its weights: a path says nothing of either."""
    found = hashlib.sha256()
    for file in sorted([*model.glob("*.json"), *model.glob("*.jinja")]):
        found.update(file.read_bytes())
    for file in (model / name for name in weight_files(Folder(model))):
        size = file.stat().st_size
        with file.open("rb") as weights:
            for part in range(_SAMPLES):
                weights.seek(size * part // _SAMPLES)
                found.update(weights.read(_SAMPLE_BYTES))
    return found.hexdigest()


@contextlib.contextmanager
def open_work_folder(out: Path, inputs: list[Path], ranks: TrainGroup) -> Iterator[Path]:
    """`out`/work, for this run alone: two runs would replace each other's head."""
    work = out / "work"
    is_input = any(out.resolve() == folder.resolve() for folder in inputs)
    if is_input or ((out / "config.json").exists() and not work.is_dir()):
        raise UserError(
            f"{shown(out)} already holds a model, which training would overwrite",
            "choose a new folder for --out",
        )
    mark = work / ranks.broadcast(f"{uuid.uuid4().hex}.mark")
    with contextlib.ExitStack() as held:
        fault = None
        try:
            if ranks.rank == 0:
                work.mkdir(parents=True, exist_ok=True)
                lock = held.enter_context((work / ".lock").open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which `kill -9` releases too
                mark.touch()
        except BlockingIOError:
            cause = f"another `train` is using {shown(out)}"
            fault = UserError(cause, "wait for it, or choose another folder for --out")
        except OSError as error:
            fault = _unwritable(out, error)
        if fault := ranks.broadcast(fault):
            raise fault
        is_shared = all(ranks.all_gather(mark.exists()))
        mark.unlink(missing_ok=True)
        if not is_shared:
            cause = f"{shown(out)} is a different folder on each node"
            raise UserError(cause, "put --out on a shared file system")
        yield work


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from error
    return folder


def _unwritable(folder: Path, error: OSError) -> UserError:
    cause = f"cannot write to {shown(folder)}: {error.strerror}"
    return UserError(cause, "choose a folder that you may write to")


def publish_head(written: Path, out: Path) -> Path | None:
    """Moves a finished head to `out`. Returns where it put another head that was there."""
    _, different, _ = filecmp.cmpfiles(written, out, _HEAD_FILES, shallow=False)
    kept = out / "work" / f"earlier-head-{uuid.uuid4().hex[:8]}" if different else None
    if kept:
        _move_head(out, kept)
    _move_head(written, out)
    shutil.rmtree(written, ignore_errors=True)
    return kept


def _move_head(source: Path, destination: Path) -> None:
    try:
        destination.mkdir(exist_ok=True)
        for name in _HEAD_FILES:
            if (source / name).exists():
                shutil.move(source / name, destination / name)
    except OSError as error:
        raise UserError(
            f"cannot move the head from {shown(source)} to {shown(destination)}: {error.strerror}",
            "make room on the disk, and run the same command again",
        ) from error
