"""The folder of learned heads: head-0001, head-0002 and so on, and a link to the served one."""

import contextlib
import fcntl
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from sgl_eagle3.errors import UserError, shown

CURRENT = "current"
_NUMBERED = re.compile(r"head-(\d+)")


class HeadFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.work = path, path / ".work"

    def next_head(self) -> Path:
        matches = filter(None, (_NUMBERED.fullmatch(each.name) for each in self.path.iterdir()))
        return self.path / f"head-{1 + max((int(match[1]) for match in matches), default=0):04}"

    def mark_as_served(self, head: Path) -> None:
        is_ours = head.resolve().parent == self.path.resolve()
        link = self.work / CURRENT
        link.symlink_to(head.name if is_ours else head)
        link.replace(self.path / CURRENT)


@contextlib.contextmanager
def open_head_folder(path: Path) -> Iterator[HeadFolder]:
    folder, current = HeadFolder(path), path / CURRENT
    if (path / "config.json").exists() or (current.exists() and not current.is_symlink()):
        raise UserError(f"{shown(path)} holds a model", "choose a folder of its own for --out")
    with contextlib.ExitStack() as held:
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock = held.enter_context((path / ".lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder.work, ignore_errors=True)  # of a run that was killed
            folder.work.mkdir(0o700)
        except BlockingIOError:
            raise UserError(f"another `learn` is using {shown(path)}", "wait for it") from None
        except OSError as error:
            cause = f"cannot write to {shown(path)}: {error.strerror}"
            raise UserError(cause, "choose a folder that you may write to") from None
        held.callback(shutil.rmtree, folder.work, ignore_errors=True)
        yield folder
