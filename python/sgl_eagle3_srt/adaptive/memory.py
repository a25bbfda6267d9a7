"""Room for the smaller draft sizes, whose graphs and backends come after the KV pool is sized."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.speculative import eagle_worker_v2 as stock

from sgl_eagle3.drafting.sizes import MOST_SMALLER_SIZES
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.base.status import status_of

_BACKEND_MIB = 512  # flashinfer's workspace alone takes 384
_GRAPH_MIB_PER_REQUEST = 2  # SGLang's own estimate for one set of decode graphs


def reserve(original: Callable[[Any], float], server_args: Any) -> float:
    """SGLang asks only when it chooses --mem-fraction-static itself."""
    status = status_of(server_args)
    if not (status and status.governor) or flags.choice(server_args, "governor") != "on":
        return original(server_args)
    requests = resolving_view(server_args).cuda_graph_config.decode.max_bs
    each = _BACKEND_MIB + _GRAPH_MIB_PER_REQUEST * requests
    return original(server_args) + MOST_SMALLER_SIZES * each


@contextlib.contextmanager
def leaving_room_for_prefill(device: str, gpu_id: int) -> Iterator[None]:
    before = stock.get_available_gpu_memory(device, gpu_id)
    yield
    after = stock.get_available_gpu_memory(device, gpu_id)
    if after < before / 2:
        raise MemoryError(
            f"they took {before - after:.1f} of the {before:.1f} GiB that was left for prefill"
        )
