"""Where a run keeps what it needs to resume, and where it puts its head."""

import contextlib
import fcntl
import filecmp
import hashlib
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgl_eagle3.checkpoint.export import HEAD_FILES, clear_scratch_folders
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.weights import weight_files
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.ranks import TrainGroup

_SAMPLES, _SAMPLE_BYTES = 256, 4096
_RUN_NAME = re.compile(r"[0-9a-f]{12}")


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
    if is_input or ((out / "config.json").exists() and not any(map(_is_a_run, work.glob("*")))):
        raise UserError(
            f"{sanitized(out)} already holds a model, which training would overwrite",
            "choose a new folder for --out",
        )
    mark = work / ranks.broadcast(f"{uuid.uuid4().hex}.mark")
    with contextlib.ExitStack() as held:
        fault = None
        try:
            if ranks.rank == 0:
                work.mkdir(parents=True, exist_ok=True)
                lock = held.enter_context((work / ".lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # which `kill -9` releases too
                mark.touch()
        except BlockingIOError:
            cause = f"another `train` is using {sanitized(out)}"
            fault = UserError(cause, "wait for it, or choose another folder for --out")
        except OSError as error:
            fault = _unwritable(out, error)
        if fault := ranks.broadcast(fault):
            raise fault
        is_shared = all(ranks.all_gather(mark.exists()))
        mark.unlink(missing_ok=True)
        if not is_shared:
            cause = f"{sanitized(out)} is a different folder on each node"
            raise UserError(cause, "put --out on a shared file system")
        yield work


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(0o700, exist_ok=True)
        folder.chmod(0o700)  # the prompts may be users' text
        clear_scratch_folders(folder)
    except OSError as error:
        raise _unwritable(folder, error) from error
    return folder


def disposable_folder(run: Path) -> Path:
    """All of work/ only if it holds nothing but runs: no head, and no file of the user's."""
    others = [each for each in run.parent.iterdir() if each.name != ".lock"]
    is_all_ours = all(_is_a_run(each) and not (each / "head").exists() for each in others)
    return run.parent if is_all_ours else run


def _is_a_run(path: Path) -> bool:
    return path.is_dir() and bool(_RUN_NAME.fullmatch(path.name))


def _unwritable(folder: Path, error: OSError) -> UserError:
    cause = f"cannot write to {sanitized(folder)}: {error.strerror}"
    return UserError(cause, "choose a folder that you may write to")


def publish_head(written: Path, out: Path) -> Path | None:
    """Moves a finished head to `out`. Returns where it put another head that was there."""
    same, _, _ = filecmp.cmpfiles(written, out, HEAD_FILES, shallow=False)
    is_another = any((out / name).exists() and name not in same for name in HEAD_FILES)
    kept = out / f"earlier-head-{uuid.uuid4().hex[:8]}" if is_another else None
    if kept:
        _move_head(out, kept)
    _move_head(written, out)
    shutil.rmtree(written, ignore_errors=True)
    return kept


def _move_head(source: Path, destination: Path) -> None:
    try:
        destination.mkdir(exist_ok=True)
        for name in HEAD_FILES:
            if (source / name).exists():
                shutil.move(source / name, destination / name)
    except OSError as error:
        raise UserError(
            f"cannot move the head from {sanitized(source)} to {sanitized(destination)}: "
            f"{error.strerror}",
            "make room on the disk, and run the same command again",
        ) from error
