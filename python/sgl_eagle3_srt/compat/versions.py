"""All that differs between the tested versions of SGLang.

Each difference is found by name, not by number, so another version works if its seams hold.
"""

import contextlib
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from sgl_eagle3_srt.compat.hooks import (
    Seam,
    patched,
    theirs,
)
from sgl_eagle3_srt.compat.protocols import Batch

TESTED = ("0.5.23", "1.0.1")


def _moved(old: str, new: str) -> str:
    return new if Seam(new).holds() else old


_BACKENDS = "srt.model_executor.runner_backend"

GRAPH_BACKEND = _moved(
    f"{_BACKENDS}.base_cuda_graph_backend.BaseCudaGraphBackend",
    f"{_BACKENDS}.base_graph_backend.BaseGraphBackend",
)
GET_CONFIG = _moved(
    "srt.utils.hf_transformers.config.get_config", "srt.hf_transformers.config.get_config"
)
CURRENT_STREAM = _moved(
    "srt.utils.common.get_current_device_stream_fast",
    "srt.utils.device.get_current_device_stream_fast",
)

REQUEST = _moved("srt.managers.schedule_batch.Req", "srt.managers.req.Req")
PRINTABLE_TEXT = _moved(
    "srt.managers.detokenizer_manager.find_printable_text",
    "srt.managers.incremental_detokenize.find_printable_text",
)

# 1.0.1 has an argmax for every device.
HAS_ROW_ARGMAX = Seam("kernels.ops.speculative.row_argmax.row_argmax").holds()
# 1.0.1 has a new sampler, whose penalties and filters are exact in verification.
HAS_OLD_SAMPLER = not Seam("srt.sampling.penalties.PenaltyRows").holds()
# 1.0.1 leaves room past the context's end in each request's KV slots and page table.
HAS_SHORT_ROWS = not Seam("srt.mem_cache.allocation_sizing.get_req_to_token_row_width").holds()

TRAVERSE_TREE = _moved(
    "srt.speculative.spec_utils.traverse_tree", "srt.sampling.grammar_mask.traverse_tree"
)

# The addresses that the custom all-reduce has yet to register with the graphs.
PENDING_INPUTS = ("_graph_inputs", "_pending_graph_inputs")

# 1.0.1 keeps each route's level of access in a table.
AUTH_LEVELS = _moved("srt.utils.auth.auth_level", "srt.utils.auth.AUTH_LEVELS")
# 1.0.1 keeps its keys out of its log, its dumps and /server_info.
SHOWS_KEYS = not Seam("srt.server_args.redact_server_args_secrets").holds()


def guard_like_weight_updates(app: Any, path: str, endpoint: Any) -> None:
    levels, model = theirs(AUTH_LEVELS), "/update_weights_from_disk"
    if isinstance(levels, dict):
        levels[path] = levels[model]
    else:
        [guarded] = [each.endpoint for each in app.routes if getattr(each, "path", "") == model]
        levels(guarded._auth_level)(endpoint)


def is_tested() -> bool:
    return version("sglang") in TESTED


def samples_plainly(sampling_info: Any) -> bool:
    """Whether no request has a seed, and nothing edits the logits. 1.0.1 keeps these facts."""
    if facts := getattr(sampling_info, "facts", None):
        return not (facts.edits_logits or facts.seeded)
    extras = ("acc_additive_penalties", "acc_scaling_penalties", "logit_bias", "sampling_seed")
    has_extras = any(getattr(sampling_info, name) is not None for name in extras)
    has_edits = sampling_info.has_watermark_candidates or sampling_info.has_custom_logit_processor
    return not (has_extras or has_edits)


def verified_with(batch: Batch, output: Any, *arguments: Any) -> tuple[Any, Any]:
    """The logits and sampling info that `eagle_sample` has used, given its arguments."""
    if HAS_OLD_SAMPLER:
        return output.next_token_logits, batch.sampling_info
    (logits, sampling_info), whole = arguments, output.gather_vocab_shard()
    return logits if logits.shape == whole.shape else whole, sampling_info


def _kv_ids(runner: Any) -> Any:
    return runner.runner_ids if hasattr(runner, "runner_ids") else runner.kv_index_translator


def translates_kv_slots(runner: Any) -> bool:
    return bool(_kv_ids(runner).is_translating)


def make_ragged(forward_batch: Any, runner: Any, layout: Any, rows: Any) -> None:
    """The forward then writes those rows' KV alone. 1.0.1 reads the layout from the batch."""
    slots = getattr(forward_batch, "iteration_ids", None) or forward_batch.kv_loc_plan
    slots.bind(forward_batch, _kv_ids(runner), cols=rows)
    forward_batch.ragged_verify_layout = forward_batch.spec_info.ragged_verify_layout = layout


def ragged_layout(forward_batch: Any) -> Any:
    holders = (forward_batch, forward_batch.spec_info)
    return next(filter(None, (getattr(x, "ragged_verify_layout", None) for x in holders)), None)


def sampling_eagerly(worker: Any) -> contextlib.AbstractContextManager[None]:
    """1.0.1 can sample inside a graph, where no hook runs."""
    if hasattr(worker, "_post_verify_graphs"):
        return patched(worker, "_post_verify_graphs", None)
    return contextlib.nullcontext()


def window_kv_indptr(triton_backend: Any, layer: Any) -> Any:
    """1.0.1 has one for each size of window."""
    if hasattr(triton_backend, "_window_rail"):
        return triton_backend._window_rail(layer)[0]
    return triton_backend.forward_metadata.window_kv_indptr


def listing_one_more(triton_backend: Any, window: int) -> contextlib.AbstractContextManager[None]:
    """Of the keys in windows of this size. 1.0.1 has several sizes."""
    if lengths := getattr(triton_backend, "window_lengths", None):
        longer = {name: length + (length == window) for name, length in lengths.items()}
        return patched(triton_backend, "window_lengths", longer)
    return patched(triton_backend, "sliding_window_size", window + 1)


@contextlib.contextmanager
def building_runtime_states(worker: Any) -> Iterator[None]:
    """0.5.23 leaves the draft's contexts to the caller, and 1.0.1 enters them itself."""
    from sglang.srt.speculative import eagle_worker_v2 as stock

    with contextlib.ExitStack() as contexts:
        if not hasattr(stock, "draft_model_scope"):
            contexts.enter_context(stock.draft_tp_context(worker.draft_parallel_layout))
            contexts.enter_context(stock.speculative_moe_backend_context())
            contexts.enter_context(stock.speculative_moe_a2a_backend_context())
        yield
