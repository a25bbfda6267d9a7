"""What `train` and `probe` tell the server that they start, through its environment."""

import json
import os
from dataclasses import asdict, dataclass

import psutil

from sgl_eagle3.errors import UserError, sanitized

VARIABLE = "SGL_EAGLE3_TRAINER"


@dataclass(frozen=True)
class Trainer:
    pid: int
    taps: tuple[int, ...]

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def of_this_server(cls) -> "Trainer | None":
        if not os.environ.get(VARIABLE):
            return None
        try:
            values = json.loads(os.environ[VARIABLE])
            return cls(int(values["pid"]), tuple(values["taps"]))
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(
                f"{VARIABLE} names no trainer: {sanitized(error)}",
                "unset it; `sgl-eagle3 train` sets it for its own server",
            ) from None


def is_alive(process: psutil.Process) -> bool:
    """A zombie counts while one of its threads still holds its memory."""
    try:
        is_zombie = process.status() == psutil.STATUS_ZOMBIE
        return bool(process.is_running() and (not is_zombie or process.num_threads() > 1))
    except psutil.NoSuchProcess:
        return False
