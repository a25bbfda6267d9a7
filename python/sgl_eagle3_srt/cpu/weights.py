"""The kernels' copies of the weights: where 8 bits change no reply, and when to pack anew."""

from collections.abc import Callable
from typing import Any

import torch

from sgl_eagle3.variables import is_off
from sgl_eagle3_srt.base.weight_events import on_weights_changed
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, patched
from sgl_eagle3_srt.compat.protocols import Batch, Request, Scheduler
from sgl_eagle3_srt.cpu.kernels.linear import Accuracy, is_screening, repack_weights

_MANAGER = "srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_UPDATER = "srt.model_executor.model_runner_components.weight_updater.WeightUpdater"

VARIABLE = "SGL_EAGLE3_CPU_8BIT"

# These hand on their logits as they are. Others may mask or cap them, and so move the argmax.
SCREENED_MODELS = {
    "GptOssForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
}

# With any other value, a request may get another token than the one with the largest logit.
_ARGMAX_SETTINGS = {
    "top_k": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "min_new_tokens": 0,
    "logit_bias": None,
    "beam_width": None,
}


@Around("srt.model_executor.model_runner.ModelRunner.maybe_apply_post_load_model_transforms")
def choose_accuracy(original: Callable[[Any], None], runner: Any) -> None:
    original(runner)
    if is_off(VARIABLE):
        return
    is_known = versions.is_tested() and type(runner.model).__name__ in SCREENED_MODELS
    may_screen = is_known and not runner.server_args.enable_watermark
    for name, module in runner.model.named_modules():
        if runner.is_draft_worker:
            # The taps differ a thousandfold in size, and one scale for each row would lose most.
            if not name.endswith("fc"):
                module.eagle3_accuracy = Accuracy.COARSE
        elif name.endswith("logits_processor") and may_screen:
            module.eagle3_accuracy = Accuracy.SCREENED


@Around("srt.managers.scheduler.Scheduler.run_batch", "batch")
def screen_if_greedy(
    original: Callable[..., Any], scheduler: Scheduler, batch: Batch, *args: Any, **kwargs: Any
) -> Any:
    switch = is_screening.numpy()
    switch[0] = not batch.return_logprob and all(map(reads_only_the_argmax, batch.reqs))
    try:
        return original(scheduler, batch, *args, **kwargs)
    finally:
        switch[0] = False


def reads_only_the_argmax(request: Request) -> bool:
    settings = request.sampling_params
    return (
        request.grammar is None
        and not (request.custom_logit_processor or request.return_sampling_mask)
        and all(getattr(settings, name) == usual for name, usual in _ARGMAX_SETTINGS.items())
    )


on_weights_changed(repack_weights)


@Around(f"{_UPDATER}.update_weights_from_disk")
@Around(f"{_UPDATER}.update_weights_from_tensor")
@Around(f"{_UPDATER}.update_weights_from_ipc")
@Around(f"{_UPDATER}.load_weights_from_distributed")
def repack_after(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        repack_weights()


@Around(f"{_MANAGER}.release_memory_occupation")
def release_memory(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    """SGLang waits for torch's default device, which in a CUDA build is CUDA even without a GPU."""
    with patched(torch, "get_device_module", lambda device=None: torch.cpu):
        return original(manager, request)
