"""How an SGLang server is told to record hidden states, and the files in which it hands them over.

Rank 0 writes one file for each stretch of a request that a forward pass covers.
"""

import contextlib
import fcntl
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from sgl_eagle3.errors import UserError, sanitized

VARIABLE = "SGL_EAGLE3_RECORD_STATES"
REQUEST_PREFIX = "recording-"
_LOCK = "owner.lock"


@dataclass(frozen=True)
class HiddenStateRecording:
    folder: Path
    taps: tuple[int, ...]

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps({"folder": str(self.folder.absolute()), "taps": self.taps})}

    @classmethod
    def requested(cls) -> "HiddenStateRecording | None":
        if not os.environ.get(VARIABLE):
            return None
        try:
            values = json.loads(os.environ[VARIABLE])
            recording = cls(Path(values["folder"]), tuple(values["taps"]))
            (recording.folder / _LOCK).stat()
        except (ValueError, LookupError, TypeError, OSError) as error:
            raise UserError(
                f"{VARIABLE} names no folder that a trainer has made: {sanitized(error)}",
                "unset it; `sgl-eagle3 train` sets it for its own server",
            ) from None
        return recording

    def wait_until_abandoned(self) -> None:
        """Returns once the process that made this recording has left it, even by `kill -9`."""
        with contextlib.suppress(FileNotFoundError), (self.folder / _LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)

    def discard(self) -> None:
        """Removes our own files, and the folder if nothing else is in it."""
        for path in [*self.folder.glob(f"{REQUEST_PREFIX}*.safetensors"), self.folder / _LOCK]:
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def put(self, request: str, start: int, states: Tensor) -> None:
        """A failed write leaves an empty file for `take` to report: raising ends the server."""
        if request.startswith(REQUEST_PREFIX) and request.removeprefix(REQUEST_PREFIX).isalnum():
            path = self._path(request, start)
            try:
                save_file({"states": states.bfloat16().cpu()}, path)
            except (OSError, SafetensorError):
                with contextlib.suppress(OSError):
                    path.write_bytes(b"")

    def take(self, request: str, length: int) -> Tensor:
        parts, start = [], 0
        while start < length:
            path = self._path(request, start)
            stored = path.read_bytes()
            path.unlink()
            if not stored:
                raise UserError(
                    f"the SGLang server cannot write hidden states to "
                    f"{sanitized(self.folder.parent)}, "
                    "probably because the disk is full",
                    "make room or set TMPDIR to another folder, and run the command again",
                )
            parts.append(load(stored)["states"])
            start += len(parts[-1])
        return torch.cat(parts)

    def _path(self, request: str, start: int) -> Path:
        return self.folder / f"{request}-{start}.safetensors"


@contextlib.contextmanager
def new_recording(taps: tuple[int, ...]) -> Iterator[HiddenStateRecording]:
    with (
        tempfile.TemporaryDirectory(prefix="sgl-eagle3-recording-") as folder,
        Path(folder, _LOCK).open("w") as lock,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield HiddenStateRecording(Path(folder), taps)
