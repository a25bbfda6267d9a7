"""Room in each request's row of KV slots for the drafts past the context's end."""

from collections.abc import Callable

from sglang.srt.mem_cache.allocation_sizing import get_alloc_reserve_per_decode
from sglang.srt.runtime_context import get_server_args

from sgl_eagle3_srt.base.status import status_of


def spare_columns(original: Callable[[], int]) -> int:
    """A tree reserves 2 x steps x topk slots ahead, and with pages of one token stock spares fewer.

    A request without max_new_tokens runs to the end, and would write into its neighbour's row.
    """
    if status_of(get_server_args()) is None:
        return original()
    return max(original(), int(get_alloc_reserve_per_decode()))
