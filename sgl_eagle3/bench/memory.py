"""How many servers can be up at once."""

import os
from pathlib import Path

from sgl_eagle3.servers.fork_server import has_accelerator

_BYTES_BESIDE_WEIGHTS = 3 << 30
_COPIES_OF_WEIGHTS = 3  # a CPU server holds 16-bit weights in float32, and again packed


def room_for_servers(target: Path) -> int:
    """On an accelerator, each server takes all the memory for its KV cache."""
    if has_accelerator():
        return 1
    weights = sum(file.stat().st_size for file in target.glob("*.safetensors"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, memory // (_BYTES_BESIDE_WEIGHTS + _COPIES_OF_WEIGHTS * weights))
