"""Chooses the C kernels for this processor on first use, and calls them."""

import ctypes
import functools
import logging
import os
import struct
from dataclasses import dataclass

import torch

from sgl_eagle3_srt.cpu.kernels import build
from sgl_eagle3_srt.cpu.kernels.signatures import SIGNATURES, Argument, pack, parameters

logger = logging.getLogger(__name__)

VARIABLE = "SGL_EAGLE3_CPU_KERNELS"


@dataclass(frozen=True)
class InstructionSet:
    lanes: int
    flags: tuple[str, ...]


INSTRUCTION_SETS = {
    "avx512": InstructionSet(16, ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw")),
    "avx2": InstructionSet(8, ("-mavx2",)),
}


class Library:
    def __init__(self, compiled: ctypes.CDLL, lanes: int) -> None:
        self.lanes = lanes
        self._library = compiled
        self._library.run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64]
        self._library.run.restype = None
        self._headers = {kernel: self._header(kernel) for kernel in SIGNATURES}

    def _header(self, kernel: str) -> bytes:
        address = ctypes.c_void_p.from_buffer(getattr(self._library, kernel)).value
        return struct.pack("qq", address, len(parameters(kernel)))

    def encode(self, kernel: str, arguments: tuple[Argument, ...]) -> bytes:
        """One call of a program, as csrc/program.c reads it. TypeError for a wrong argument."""
        return self._headers[kernel] + pack(kernel, arguments)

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
    instructions = INSTRUCTION_SETS[name]
    try:
        return Library(build.load(instructions.flags), instructions.lanes)
    except build.CompilerError as error:
        cause = f"did not build: {error}"
        remedy = "install gcc, or name a C compiler with OpenMP in CC"
    except OSError as error:
        cause = f"could not be stored or loaded: {error}"
        remedy = "set TMPDIR to a folder that you may write to and run programs from"
    logger.warning(
        "sgl-eagle3: serving with plain torch, several times slower, because the CPU kernels "
        "%s\n  remedy: %s",
        cause,
        remedy,
    )
    return None
