"""The default selector, `all`, means the target. Only `draft` reaches a separate head.

The head's tensors have the names of the target's first layer, final norm and lm_head.
"""

from collections.abc import Callable
from typing import Any

from sgl_eagle3_srt.weight_sync.head_updater import head_updater_of


def select_runners(original: Callable[..., Any], manager: Any, selector: str = "all") -> Any:
    head = head_updater_of(manager.draft_worker)
    if selector == "all" and head and not head.is_selected_by_all:
        selector = "target"
    return original(manager, selector)


def end_update(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    """A session that began without the head may have updated it all the same."""
    reply = original(manager, request)
    head = head_updater_of(manager.draft_worker)
    if head and head.is_open:
        head.end_weight_update(run_post_load=False)
    return reply


def check_weights(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    """Checks that only read cover the head. A reset spoils only what the same selector updates."""
    head = head_updater_of(manager.draft_worker)
    if head is None:
        return original(manager, request)
    if request.action == "reset_tensors":
        with head.own_tensors_only():
            return original(manager, request)
    with head.selected_by_all():
        return original(manager, request)
