"""Adds our status to /server_info, and corrects SGLang's accept rate.

SGLang divides accepted drafts by one draft size, which is wrong once that size varies. It already
adds up each step's "cap", the tokens verified for a request, if a worker reports one.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers.scheduler_components import metrics_reporter
from sglang.srt.runtime_context import get_server_args, get_spec

from sgl_eagle3_srt.base.draft_trace import trace_of
from sgl_eagle3_srt.base.reporting import sendable
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.compat.hooks import Around, patched
from sgl_eagle3_srt.compat.protocols import Batch, StepResult

_COMPONENTS = "srt.managers.scheduler_components"
_STATE = f"{_COMPONENTS}.internal_state.SchedulerInternalStateController"
_REPORTER = f"{_COMPONENTS}.metrics_reporter.SchedulerMetricsReporter"
_MANAGER = "srt.managers.tokenizer_manager.TokenizerManager"


def _size_varies() -> bool:
    status = status_of(get_server_args())
    return status is not None and (status.governor or get_spec().speculative_adaptive)


@Around(f"{_REPORTER}.snapshot_spec_decode_metrics", "batch result")
def count_verified(
    original: Callable[..., Any], reporter: Any, batch: Batch, result: StepResult
) -> Any:
    if _size_varies():
        if (lens := trace_of(result).verify_lens) is None:
            lens = torch.full_like(result.accept_lens, result.speculative_num_draft_tokens)
        result.cap_lens = lens
    return original(reporter, batch, result)


@Around(f"{_REPORTER}.report_decode_stats")
def report_at_the_mean_size(
    original: Callable[..., None], reporter: Any, *args: Any, **kwargs: Any
) -> None:
    """For the log and the gauge."""
    if not (reporter.spec_num_cap_tokens and _size_varies()):
        return original(reporter, *args, **kwargs)
    mean = SimpleNamespace(
        speculative_num_draft_tokens=reporter.spec_num_cap_tokens / reporter.spec_num_forward_ct,
        speculative_num_steps=get_spec().speculative_num_steps,
    )
    with patched(metrics_reporter, "get_spec", lambda: mean):
        return original(reporter, *args, **kwargs)


@Around(f"{_MANAGER}._calculate_spec_decoding_metrics", "meta_info recv_obj i")
def correct_meta_info(
    original: Callable[..., None], manager: Any, meta_info: Any, recv_obj: Any, i: int
) -> None:
    # The tokenizer's process never learns of a late fallback, after which no counts arrive.
    if getattr(recv_obj, "spec_verify_ct", None):
        original(manager, meta_info, recv_obj, i)
    if "spec_cap_length" in meta_info and _size_varies():
        proposed = recv_obj.spec_num_cap_tokens[i] - meta_info["spec_verify_ct"]
        meta_info["spec_num_proposed_drafts"] = proposed
        meta_info["spec_accept_rate"] = meta_info["spec_num_correct_drafts"] / max(1, proposed)


@Around(f"{_STATE}._add_speculative", "state")
def add_to_server_info(original: Callable[..., None], controller: Any, state: Any) -> None:
    original(controller, state)
    if status := status_of(get_server_args()):
        state["eagle3"] = sendable(status.to_json())
