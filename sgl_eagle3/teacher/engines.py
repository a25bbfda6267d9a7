"""Starts the target in the engine that the user chose, once for all ranks where they can share."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import Teacher
from sgl_eagle3.servers.client import Client
from sgl_eagle3.servers.connection import loopback
from sgl_eagle3.servers.server import Spawn, spawn_sglang
from sgl_eagle3.teacher.in_sglang import SglangTeacher, teacher_server
from sgl_eagle3.teacher.in_transformers import TransformersTeacher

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
def open_teacher(spec: TeacherSpec, ranks: TrainGroup) -> Iterator[Teacher]:
    """Every rank must enter and leave together."""
    if spec.engine == "transformers":
        yield TransformersTeacher(spec.folder, spec.taps, spec.stops, ranks.device)
    elif ranks.rank == 0:
        with teacher_server(
            spec.folder, spec.taps, spec.launch_flags, spec.log, spec.spawn
        ) as server:
            ranks.broadcast((server.port, server.key))
            yield SglangTeacher(server)
            ranks.wait_for_all()
    else:
        port, key = ranks.broadcast(cast(tuple[int, str], None))
        with contextlib.closing(Client("target", loopback(port), key)) as client:
            yield SglangTeacher(client)
            ranks.wait_for_all()
    ranks.wait_for_all()  # until rank 0's server has left every device
