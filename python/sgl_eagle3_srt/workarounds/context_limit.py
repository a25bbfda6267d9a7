"""Gives a request the whole context. SGLang refuses one that leaves no room there for a draft.

The drafts then pass the context's end. SGLang extends the RoPE tables for that. 1.0.1 also widens
each request's row of KV slots, and sizes its page tables by that row. On 0.5.23 both are built
as for a longer context, which holds the drafts.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from sglang.srt.mem_cache import allocation_sizing

from sgl_eagle3_srt.base.scope import speculates
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, patched
from sgl_eagle3_srt.compat.protocols import Scheduler

_SCHEDULER = "srt.managers.scheduler.Scheduler"


@Around("srt.managers.utils.compute_num_reserved_tokens")
def reserve_nothing(original: Callable[[], int]) -> int:
    return 0 if speculates() else original()


@Around(
    "srt.mem_cache.allocation_sizing.get_req_to_token_extra_context_len",
    when=versions.HAS_SHORT_ROWS,
)
def spare_columns(original: Callable[[], int]) -> int:
    return original() + _overshoot()


@Around(f"{_SCHEDULER}.init_all_attention_backends", when=versions.HAS_SHORT_ROWS)
@Around(f"{_SCHEDULER}.init_all_cuda_graphs", when=versions.HAS_SHORT_ROWS)
def widen_tables(original: Callable[[Any], None], scheduler: Scheduler) -> None:
    """Around each stage that builds attention backends, which read the context's length then."""
    head = getattr(scheduler.draft_worker, "draft_worker", None)
    runners = [scheduler.tp_worker.model_runner, *([head.draft_runner] if head else [])]
    lengths = [runner.model_config.context_len + _overshoot() for runner in runners]
    with contextlib.ExitStack() as patches:
        for runner, length in zip(runners, lengths, strict=True):
            patches.enter_context(patched(runner.model_config, "context_len", length))
        original(scheduler)


def _overshoot() -> int:
    """Two drafts: the overlap scheduler takes one step more for a request that has ended."""
    return int(allocation_sizing.get_alloc_reserve_per_decode()) if speculates() else 0
