"""Releasing memory discards all weights, and a trainer then sends only the target's."""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_context, get_exec

from sgl_eagle3_srt.weight_sync.head_updater import is_separate_head


def back_up_the_head(
    original: Callable[..., Any], *, model_config: Any, is_draft_worker: bool, **options: Any
) -> Any:
    """The memory saver's own backup keeps all that loading allocates, not only the parameters."""
    is_a_head = is_draft_worker and is_separate_head(model_config)
    if is_a_head and get_exec().features.enable_memory_saver:
        get_context().override("sgl_eagle3.weight_sync", enable_draft_weights_cpu_backup=True)
    return original(model_config=model_config, is_draft_worker=is_draft_worker, **options)
