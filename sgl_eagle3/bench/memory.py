"""Whether several servers can be up at once."""

import os
from pathlib import Path

from sgl_eagle3.servers.fork_server import has_accelerator

_BYTES_BESIDE_WEIGHTS = 3 << 30
_COPIES_OF_WEIGHTS = 3  # a CPU server holds 16-bit weights in float32, and again packed


def fit_side_by_side(servers: int, target: Path) -> bool:
    """On an accelerator, each server takes all the memory for its KV cache."""
    weights = sum(file.stat().st_size for file in target.glob("*.safetensors"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    needed = servers * (_BYTES_BESIDE_WEIGHTS + _COPIES_OF_WEIGHTS * weights)
    return not has_accelerator() and needed < memory
