"""Compiles the C kernels for this processor on first use, and keeps the result in a cache."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Argument: TypeAlias = Tensor | int | float | None

VARIABLE = "SGL_EAGLE3_CPU_KERNELS"
_SOURCES = Path(__file__).parent / "csrc"
_FLAGS = ["-O3", "-std=gnu11", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast", "-mfma"]


@dataclass(frozen=True)
class InstructionSet:
    lanes: int
    flags: tuple[str, ...]


INSTRUCTION_SETS = {
    "avx512": InstructionSet(16, ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw")),
    "avx2": InstructionSet(8, ("-mavx2",)),
}


class Library:
    def __init__(self, path: Path, lanes: int) -> None:
        self.lanes = lanes
        self._library = ctypes.CDLL(str(path))
        self._library.run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64]
        self._library.run.restype = None

    def encode(self, kernel: str, arguments: tuple[Argument, ...]) -> bytes:
        """One call of a program, as csrc/program.c reads it."""
        address = ctypes.c_void_p.from_buffer(getattr(self._library, kernel)).value
        layout = "".join("d" if isinstance(value, float) else "q" for value in arguments)
        words = (v.data_ptr() if isinstance(v, Tensor) else v or 0 for v in arguments)
        return struct.pack(f"qq{layout}", address, len(arguments), *words)

    def run(self, program: bytes) -> None:
        self._library.run(program, len(program) // 8, torch.get_num_threads())


def runnable() -> list[str]:
    """The kernel sets that this processor can run, fastest first."""
    names = [*INSTRUCTION_SETS, "torch"]
    best = torch.backends.cpu.get_cpu_capability().lower()
    return names[names.index(best) :] if best in names else ["torch"]


@functools.cache
def library() -> Library | None:
    """None means that the torch reference implementations do the work."""
    name = os.environ.get(VARIABLE) or runnable()[0]
    if name not in runnable():
        raise ValueError(f"{VARIABLE} is {name!r}; this processor runs {', '.join(runnable())}")
    if name == "torch":
        return None
    try:
        return Library(_compiled(INSTRUCTION_SETS[name]), INSTRUCTION_SETS[name].lanes)
    except (OSError, subprocess.SubprocessError) as error:
        logger.warning(
            "sgl-eagle3: serving with plain torch, several times slower, because the CPU kernels "
            "did not build: %s\n  remedy: install gcc, or name a C compiler with OpenMP in CC",
            getattr(error, "stderr", None) or error,
        )
        return None


def _compiled(instructions: InstructionSet) -> Path:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *instructions.flags]
    sources = sorted(_SOURCES.glob("*.[ch]"))
    recipe = repr(command).encode() + b"".join(source.read_bytes() for source in sources)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sgl-eagle3"
    path = cache / f"kernels-{hashlib.sha256(recipe).hexdigest()[:16]}.so"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Ranks may build at once, so each publishes a whole file or nothing.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = Path(scratch) / path.name
            units = [str(source) for source in sources if source.suffix == ".c"]
            command += [*units, "-lm", "-o", str(built)]
            subprocess.run(command, check=True, capture_output=True, text=True, timeout=300)
            built.replace(path)
    return path
