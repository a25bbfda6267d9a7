"""Keeps a CPU trainer's resident memory at what its tensors need."""

import ctypes
import functools
import platform

_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
_LARGE_BYTES = 256 << 10


@functools.cache
def return_large_blocks() -> None:
    """A long text's scores come in every size, and leave holes in the heap that glibc keeps.

    Mapping each one anew costs page faults, so a run of short texts does without.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
