"""Sends each of SGLang's updates to the model that it is meant for.

The head's tensors have the names of the target's first layer, final norm and lm_head. So the
default selector, `all`, means the target, and a head's weights are refused on their way there.
Each change of the target is noted, since `learn` reads the lm_head from the target's files.
"""

from collections.abc import Callable, Iterable
from typing import Any

from sglang.srt.managers.io_struct import UpdateWeightFromDiskReqOutput
from sglang.srt.runtime_context import get_context, get_exec, get_server_args, get_spec

from sgl_eagle3.checkpoint import canonical_name
from sgl_eagle3.checkpoint.head import holds_a_head
from sgl_eagle3.checkpoint.locate import open_source
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.base.tp_group import gather_in_step
from sgl_eagle3_srt.compat.hooks import Around, patched
from sgl_eagle3_srt.weight_sync.head_updater import head_updater_of, is_separate_head

_MANAGER = "srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_UPDATER = "srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_PARTS = "srt.model_executor.model_runner_components"
_ONLY_IN_HEADS = ("d2t", "t2d", "fc.weight", "layers.0.hidden_norm.weight")


@Around(f"{_MANAGER}._select_runners", "selector")
def select_runners(original: Callable[..., Any], manager: Any, selector: str = "all") -> Any:
    head = head_updater_of(manager.draft_worker)
    if selector == "all" and head and not head.is_selected_by_all:
        selector = "target"
    return original(manager, selector)


@Around(f"{_MANAGER}.end_weight_update")
def end_update(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    """A session that began without the head may have updated it all the same."""
    reply = original(manager, request)
    head = head_updater_of(manager.draft_worker)
    if head and head.is_open:
        head.end_weight_update(run_post_load=False)
    return reply


@Around(f"{_MANAGER}.check_weights")
def check_weights(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    """Checks that only read cover the head. A reset spoils only what the same selector updates."""
    head = head_updater_of(manager.draft_worker)
    if head is None:
        return original(manager, request)
    if request.action == "reset_tensors":
        with head.own_tensors_only():
            return original(manager, request)
    with patched(head, "is_selected_by_all", True):
        return original(manager, request)


@Around(f"{_PARTS}.load_model_utils.load_model_with_memory_saver", "model_config is_draft_worker")
def back_up_the_head(
    original: Callable[..., Any], *, model_config: Any, is_draft_worker: bool, **options: Any
) -> Any:
    """Releasing memory discards all weights, and a trainer then sends only the target's."""
    is_a_head = is_draft_worker and is_separate_head(model_config)
    if is_a_head and get_exec().features.enable_memory_saver:
        get_context().override("sgl_eagle3.weight_sync", enable_draft_weights_cpu_backup=True)
    return original(model_config=model_config, is_draft_worker=is_draft_worker, **options)


@Around(f"{_MANAGER}.update_weights_from_disk")
def from_disk(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    if _is_guarded() and any(gather_in_step(_is_a_head(request.model_path))):
        refusal = UserError(
            f"{sanitized(request.model_path)} holds a draft head, and this route updates the "
            "target\nnothing was changed",
            "give a checkpoint of the target, or replace the head with `sgl-eagle3 swap`",
        )
        logger.error("%s", refusal)
        return UpdateWeightFromDiskReqOutput(success=False, message=str(refusal))
    reply = original(manager, request)
    _note_update(is_on_disk=reply.success)  # a failure can leave it half loaded
    return reply


@Around(f"{_MANAGER}.update_weights_from_ipc")
def from_ipc(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    _note_update(is_on_disk=False)
    return original(manager, request)


@Around(f"{_UPDATER}.end_weight_update", "run_post_load")
def end_session(original: Callable[..., Any], updater: Any, *, run_post_load: bool) -> Any:
    """A session in which SGLang loaded nothing is one in which a trainer wrote in place."""
    if run_post_load and not updater.get_model_runner().is_draft_worker:
        _note_update(is_on_disk=False)
    return original(updater, run_post_load=run_post_load)


@Around(f"{_UPDATER}.update_weights_from_tensor", "named_tensors")
@Around(f"{_UPDATER}.load_weights_from_distributed", "named_tensors")
def from_tensors(
    original: Callable[..., Any], updater: Any, named_tensors: Any, *args: Any, **kwargs: Any
) -> Any:
    """On the runner, so that a broadcast has been received and its sender does not hang."""
    if updater.get_model_runner().is_draft_worker:
        return original(updater, named_tensors, *args, **kwargs)
    if _is_guarded() and (name := next(filter(_is_only_in_heads, _names(named_tensors)), None)):
        message = f"{sanitized(name)} belongs to a draft head, and this update is for the target"
        remedy = 'send the head\'s tensors in a request of their own, with "selector": "draft"'
        return False, str(UserError(f"{message}\nnothing was changed", remedy))
    _note_update(is_on_disk=False)
    return original(updater, named_tensors, *args, **kwargs)


def _note_update(is_on_disk: bool) -> None:
    if status := status_of(get_server_args()):
        status.target_updates += 1
        status.is_target_on_disk = is_on_disk


def _is_guarded() -> bool:
    """An MTP layer is updated with its target, as without the plugin."""
    algorithm = get_spec().speculative_algorithm
    return algorithm != "EAGLE" if status_of(get_server_args()) else algorithm == "EAGLE3"


def _is_a_head(path: str) -> bool:
    try:
        return holds_a_head(open_source(path))
    except Exception:  # what we cannot read is SGLang's to judge
        logger.debug("cannot tell what %s holds", sanitized(path), exc_info=True)
        return False


def _names(named_tensors: Any) -> Iterable[str]:
    if isinstance(named_tensors, dict):  # a flattened bucket
        return (each.name for each in named_tensors["metadata"])
    return (name for name, _ in named_tensors)


def _is_only_in_heads(name: str) -> bool:
    return "midlayer." in name or canonical_name(name) in _ONLY_IN_HEADS
