"""Gives a request the whole context. SGLang refuses one that leaves no room there for a draft.

The drafts then pass the context's end. SGLang extends the RoPE tables for that. 1.0.1 also widens
each request's row of KV slots, and sizes its page tables by that row; 0.5.23 does neither.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache import allocation_sizing
from sglang.srt.runtime_context import get_spec, max_speculative_num_draft_tokens

from sgl_eagle3_srt.base.scope import speculates


def reserve_nothing(original: Callable[[], int]) -> int:
    return 0 if speculates() else original()


def spare_columns(original: Callable[[], int]) -> int:
    """A tree takes 2 x steps x topk slots ahead, and would write into its neighbour's row."""
    if not speculates():
        return original()
    return max(original(), int(allocation_sizing.get_alloc_reserve_per_decode()))


def stay_inside_page_tables(original: Callable[[Any], Any], worker: Any) -> Any:
    """A GPU's tables end with the context, so an answer that gets there ends a draft sooner.

    This leaves the room that SGLang asks of a request with max_new_tokens. A CPU has no tables.
    """
    limits = original(worker)
    if worker.device == "cpu" or not speculates():
        return limits
    *before, max_req_len, max_req_input_len = limits[:6]
    branches = get_spec().speculative_num_steps * get_spec().speculative_eagle_topk
    usable = worker.model_config.context_len - max(branches, max_speculative_num_draft_tokens())
    # The scheduler stays one token below each of the two.
    return *before, min(max_req_len, usable + 1), min(max_req_input_len, usable), *limits[6:]
