"""Chooses the C kernels for this processor on first use, and calls them."""

import ctypes
import functools
import logging
import os
import struct
from dataclasses import dataclass

import torch

from sgl_eagle3_srt.cpu.kernels import build
from sgl_eagle3_srt.cpu.kernels.signatures import Argument, pack, parameters, real_of

logger = logging.getLogger(__name__)

VARIABLE = "SGL_EAGLE3_CPU_KERNELS"


@dataclass(frozen=True)
class InstructionSet:
    lanes: int
    flags: tuple[str, ...]


_AVX512 = ("-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw")
# Fastest first. A processor that runs one runs those after it.
INSTRUCTION_SETS = {
    "amx": InstructionSet(16, (*_AVX512, "-mamx-tile", "-mamx-bf16")),
    "avx512bf16": InstructionSet(16, (*_AVX512, "-mavx512bf16", "-mavx512vnni")),
    "avx512": InstructionSet(16, _AVX512),
    "avx2": InstructionSet(8, ("-mavx2",)),
}


class Library:
    def __init__(self, instructions: InstructionSet) -> None:
        self.lanes = instructions.lanes
        self.uses_amx = "-mamx-tile" in instructions.flags
        self._built = functools.cache(
            lambda real: build.load(instructions.flags + ("-DBFLOAT16",) * (real.itemsize == 2))
        )
        self._header = functools.cache(self._find_header)
        self._run = self._built(torch.float32).run
        self._run.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64]
        self._run.restype = None

    def _find_header(self, kernel: str, real: torch.dtype) -> bytes:
        address = ctypes.c_void_p.from_buffer(getattr(self._built(real), kernel)).value
        return struct.pack("qq", address, len(parameters(kernel)))

    def encode(self, kernel: str, arguments: tuple[Argument, ...]) -> bytes:
        """One call of a program, as csrc/program.c reads it. TypeError for a wrong argument."""
        return self._header(kernel, real_of(arguments[0])) + pack(kernel, arguments)

    def run(self, program: bytes) -> None:
        self._run(program, len(program) // 8, torch.get_num_threads())


def runnable() -> list[str]:
    """The kernel sets that this processor can run, fastest first."""
    names = [*INSTRUCTION_SETS, "torch"]
    best = torch.backends.cpu.get_cpu_capability().lower()
    if best == "avx512" and torch.cpu._is_avx512_bf16_supported():
        # A process must ask Linux before it uses the tiles.
        best = "amx" if torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx() else names[1]
    return names[names.index(best) :] if best in names else ["torch"]


@functools.cache
def library() -> Library | None:
    """None means that the torch reference implementations do the work."""
    names, wanted = runnable(), os.environ.get(VARIABLE)
    if wanted and wanted not in names:
        raise ValueError(f"{VARIABLE} is {wanted!r}; this processor runs {', '.join(names)}")
    if (wanted or names[0]) == "torch":
        return None
    for name in [wanted] if wanted else names[:-1]:  # an old compiler lacks the newest sets
        try:
            return Library(INSTRUCTION_SETS[name])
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
