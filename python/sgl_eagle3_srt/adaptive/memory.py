"""Room for the smaller draft sizes and for more running requests, taken from the KV pool.

SGLang caps a speculating server at 48 requests, because drafts stop paying there. A governor
stops drafting instead. All sizes here are in MiB on one rank, and are estimates.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.arg_groups import memory_hook, overrides
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.environ import envs
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative import eagle_worker_v2 as stock

from sgl_eagle3.check.planner import DEFAULT_REQUESTS
from sgl_eagle3.checkpoint.locate import open_source
from sgl_eagle3.checkpoint.weights import stored_bytes
from sgl_eagle3.drafting import ngram
from sgl_eagle3.drafting.sizes import DraftSize, Ladder
from sgl_eagle3_srt.base.reporting import logger
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.compat.hooks import Around
from sgl_eagle3_srt.launch.arguments import declare
from sgl_eagle3_srt.launch.resolved import reporting

_MIB = 2**20
_BACKEND_MIB = 512  # flashinfer's workspace alone takes 384
_GRAPH_MIB_PER_REQUEST = 2  # SGLang's own estimate for one set of decode graphs
# Of a KV index, for each token of the context. Others take int32, and these three index pages.
_INDEX_BYTES = {"triton": 8, "trtllm_mha": 0, "trtllm_mla": 0, "flashmla": 0}
_LOGIT_BYTES = 16  # in float32: the target's logits and the head's, and the probabilities of both
_DISPATCHED_TOKENS = 128  # on each rank: the least that any all-to-all backend takes by default
_SCATTERING = ("deepep", "mooncake", "nixl")  # each rank dispatches only its share of a batch
_REQUESTS_ON_A_CPU = 256  # where no buffer but the logits grows with them
# The most of the KV pool that goes to the smaller sizes; and to those and more requests together.
_SHARE_FOR_SIZES, _SHARE_FOR_REQUESTS = 1 / 2, 1 / 4


@Around("srt.arg_groups.pipeline.run_resolution_pipeline")
def make_room(original: Callable[[Any], None], server_args: Any) -> None:
    """Last of all, when the backends and the draft's size are known, and that the governor runs."""
    original(server_args)
    status, args = status_of(server_args), resolving_view(server_args)
    if not (status and status.governor):
        return
    with reporting(status):
        requests = args.max_running_requests
        may_rise = server_args.max_running_requests is None and requests == DEFAULT_REQUESTS
        if args.device != "cpu":
            requests = _reserve(server_args, may_rise)
        elif may_rise and not _states_of_a_request(server_args):
            requests = _REQUESTS_ON_A_CPU
        if requests != args.max_running_requests:
            logger.warning("sgl-eagle3: with the governor, up to %d requests run at once", requests)
            status.cap_without_governor = args.max_running_requests
            declare(server_args, max_running_requests=requests)


def _reserve(server_args: Any, may_rise: bool) -> int:
    """Lowers a --mem-fraction-static that SGLang has chosen, and returns the requests that fit."""
    args = resolving_view(server_args)
    total, fraction = memory_hook.get_device_memory_capacity(args.device), args.mem_fraction_static
    requests: int = args.max_running_requests
    if not total:
        return requests
    weights = _weights(args)
    if weights is None or weights >= total * fraction:  # quantized while loading, or offloaded
        weights = total / 2
    pool = max(0, total * fraction - weights)
    spare = most_of_pool = pool * _SHARE_FOR_REQUESTS
    if is_given := server_args.mem_fraction_static is not None:
        sglangs = overrides.pre_capture_activation_reserve_mb_of(args, total)
        spare = total * (1 - fraction) - sglangs - memory_hook.reserve_for_graph_mb(server_args)
    states, most_dispatched = _states_of_a_request(server_args), _most_dispatched(args)
    # No further than the graphs: nothing is reserved for the activations of a larger batch.
    for size in _graphed_batches(args) if may_rise else ():
        more_states = (size - args.max_running_requests) * states
        needed = _needed(server_args, size)
        fits = needed <= spare and more_states + needed * (not is_given) <= most_of_pool
        if fits and requests < size <= most_dispatched:
            requests = size
    if not (is_given or overrides.post_capture_kv_sizing_planned(server_args)):
        taken = min(_needed(server_args, requests), pool * _SHARE_FOR_SIZES)
        declare(server_args, mem_fraction_static=round(fraction - taken / total, 3))
    return requests


def _needed(server_args: Any, requests: int) -> float:
    """Beyond what the same launch takes without the governor."""
    args, model = resolving_view(server_args), model_config_of(server_args)
    full = DraftSize(args.speculative_num_steps, nodes := args.speculative_num_draft_tokens)
    phases = (*overrides.attention_backends_of(args), args.speculative_draft_attention_backend)
    index = max(_INDEX_BYTES.get(name, 4) for name in phases if name)

    def buffers(size: DraftSize) -> float:
        """Of one request. Each node indexes the whole context, in verify and in draft extend, and
        so does each branch of each draft step. The verify mask takes a byte."""
        rows = 2 * size.nodes + size.steps * args.speculative_eagle_topk
        return float(rows * index + size.nodes) * model.context_len / _MIB

    # Ragged graphs take the place of one or more of these sizes.
    *smaller, _ = Ladder.up_to(full, args.speculative_eagle_topk).sizes
    graphed = min(requests, max(_graphed_batches(args), default=0))
    sizes = sum(_BACKEND_MIB + graphed * (_GRAPH_MIB_PER_REQUEST + buffers(s)) for s in smaller)
    slots_and_logits = (4 * model.context_len + nodes * model.vocab_size * _LOGIT_BYTES) / _MIB
    more_requests = (requests - args.max_running_requests) * (buffers(full) + slots_and_logits)
    lookup = ngram.MOST_BYTES / _MIB * (requests > args.max_running_requests)
    return float(sizes + more_requests + lookup)


def _states_of_a_request(server_args: Any) -> float:
    """What SGLang itself sets aside from the KV pool for each request under the cap."""
    args, model = resolving_view(server_args), model_config_of(server_args)
    nodes = args.speculative_num_draft_tokens
    if recurrent := mambaish_config(model):
        ranks = {"tp_size": args.tp_size, "attn_tp_size": args.tp_size}
        try:
            with get_parallel().override(**ranks, enable_cp_tp_group_sharing=False):
                state = recurrent.mamba2_cache_params.mamba_cache_per_req
        except (AttributeError, ValueError):
            # This family's size depends on settings that only the ranks know.
            return math.inf
        return float((1 + nodes) * state / _MIB)
    if model.is_hybrid_swa and args.disable_radix_cache:
        tokens = model.sliding_window_size + nodes * envs.SGLANG_SWA_EVICTION_INTERVAL.get()
        width = model.get_swa_num_kv_heads(args.tp_size) * 2 * model.swa_head_dim
        layers = len(model.swa_attention_layer_ids)
        return float(tokens * layers * width * model.dtype.itemsize / _MIB)
    return 0


def _most_dispatched(args: Any) -> float:
    """The requests whose whole drafts fit the all-to-all buffers of the experts."""
    if (backend := args.moe_a2a_backend) == "none":
        return math.inf
    given = getattr(envs, f"SGLANG_{backend.upper()}_NUM_MAX_DISPATCH_TOKENS_PER_RANK", None)
    tokens = _DISPATCHED_TOKENS if given is None else given.get() or _DISPATCHED_TOKENS
    ranks = args.tp_size if backend in _SCATTERING else 1
    return float(tokens * ranks / args.speculative_num_draft_tokens)


def _graphed_batches(args: Any) -> list[int]:
    decode = args.cuda_graph_config.decode
    return [] if decode.backend == Backend.DISABLED else list(decode.bs)


def _weights(args: Any) -> float | None:
    try:
        source = open_source(args.model_path, args.revision, args.download_dir)
        return float(stored_bytes(source) / args.tp_size / _MIB)
    except Exception:  # SGLang loads from more places than we can read
        logger.debug("cannot tell the size of the target's weights", exc_info=True)
        return None


@contextlib.contextmanager
def leaving_room_for_prefill(device: str, gpu_id: int) -> Iterator[None]:
    before = stock.get_available_gpu_memory(device, gpu_id)
    yield
    after = stock.get_available_gpu_memory(device, gpu_id)
    if after < before / 2:
        raise MemoryError(
            f"they took {before - after:.1f} of the {before:.1f} GiB that was left for prefill"
        )
