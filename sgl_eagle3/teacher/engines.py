"""Starts the target in the engine that the user chose, once for all ranks where they can share."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from sgl_eagle3.ranks import Ranks
from sgl_eagle3.servers.client import Client, loopback
from sgl_eagle3.servers.server import Spawn, spawn_sglang
from sgl_eagle3.teacher.capture import Capture, new_capture
from sgl_eagle3.teacher.in_sglang import SglangTeacher, recording_server
from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from sgl_eagle3.teacher.samples import Teacher

Engine = Literal["transformers", "sglang"]


@dataclass(frozen=True)
class TeacherSpec:
    folder: Path
    taps: tuple[int, ...]
    stops: Collection[int]
    engine: Engine
    launch_flags: Sequence[str]
    log: Path
    spawn: Spawn = spawn_sglang


@contextlib.contextmanager
def open_teacher(spec: TeacherSpec, ranks: Ranks) -> Iterator[Teacher]:
    """Every rank must enter and leave together."""
    if spec.engine == "transformers":
        yield TransformersTeacher(spec.folder, spec.taps, spec.stops, ranks.device)
    elif ranks.rank == 0:
        with (
            new_capture(spec.taps) as capture,
            recording_server(
                spec.folder, capture, spec.launch_flags, spec.log, spec.spawn
            ) as server,
        ):
            ranks.firsts((server.port, capture))
            yield SglangTeacher(server, capture)
            ranks.wait_for_all()
    else:
        port, capture = ranks.firsts(cast(tuple[int, Capture], None))
        with contextlib.closing(Client("target", loopback(port))) as client:
            yield SglangTeacher(client, capture)
            ranks.wait_for_all()
    ranks.wait_for_all()  # until rank 0's server has left every device
