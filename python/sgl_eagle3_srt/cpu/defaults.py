"""Server arguments and process settings that suit a CPU.

The user's own flags win, but for those that need a GPU: each of those is changed with a finding.
"""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.model_executor.cuda_graph_config import Backend
from sglang.srt.runtime_context import get_parallel

from sgl_eagle3.check import Launch
from sgl_eagle3.check.backends import repair_cpu_flags
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import Findings
from sgl_eagle3_srt.base.reporting import log_findings
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Replace, Resolution
from sgl_eagle3_srt.cpu.activation import NAME, require_cpu

# SGLang would fill the machine's memory with KV cache.
_KV_TOKENS = 16384
# Padding costs real arithmetic here, so the steps are small.
_GRAPH_BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_MAX_GRAPH_BATCH = 32


@Resolution("srt.arg_groups.serving_hook.handle_missing_default_values")
def choose_dtype(server_args: Any, step: Callable[[Any], None]) -> None:
    """Ahead of the other defaults, because the head's check needs it."""
    step(server_args)
    require_cpu(resolving_view(server_args).device)
    if resolving_view(server_args).dtype == "auto":
        # Exact, and as fast where memory is the limit: the weights are still read as 16 bits.
        declare_resolution(server_args, NAME, dtype="float32")


def apply_defaults(args: Any) -> None:
    if args.max_total_tokens is None:
        args.max_total_tokens = max(_KV_TOKENS, 2 * (args.context_length or 0))
    if args.moe_runner_backend == "auto":
        args.moe_runner_backend = "triton"  # the weight layout that torch's experts read
    if args.disaggregation_mode == "decode" and not args.disaggregation_decode_retraction_backup:
        args.disaggregation_decode_retraction_backup = "cpu_tensor"  # the other kind pins memory
    args.disable_overlap_schedule = True  # there is no device to overlap with
    args.sleep_on_idle = True  # SGLang's polling would take a core from the machine's other work

    graphs = copy.deepcopy(args.cuda_graph_config)
    graphs.prefill.backend = Backend.DISABLED
    if graphs.decode.bs is None:
        largest = graphs.decode.max_bs or _MAX_GRAPH_BATCH
        graphs.decode.bs = [*(size for size in _GRAPH_BATCH_SIZES if size < largest), largest]
    args.cuda_graph_config = graphs


@Resolution("srt.arg_groups.attention_hook.handle_deterministic_inference")
def choose_attention_backend(server_args: Any, step: Callable[[Any], None]) -> None:
    """SGLang's pick for a CPU, intel_amx, has passed the models' lists of backends by now."""
    if resolving_view(server_args).attention_backend == "intel_amx":
        declare_resolution(server_args, NAME, attention_backend=NAME)
    step(server_args)


@Replace("srt.model_executor.model_runner.ModelRunner.maybe_enable_batch_invariant_mode")
def keep_kernels(_model_runner: Any) -> None:
    """Ours give a row the same result in any batch. SGLang's replacements need Triton and a GPU."""


@Around(
    "srt.sampling.penaltylib.orchestrator.BatchedPenalizerOrchestrator.__init__",
    "penalizers",
    when=versions.HAS_OLD_SAMPLER,
)
def order_penalties(original: Callable[..., None], penalties: Any, *args: Any, **kw: Any) -> None:
    """The repetition penalty comes last, as it does on a GPU.

    Without the overlap scheduler 0.5.23 takes the order of a set, which changes with each launch.
    """
    original(penalties, *args, **kw)
    by_kind = sorted(penalties.penalizers.items(), key=lambda entry: entry[1].is_multiplicative)
    penalties.penalizers = dict(by_kind)


@Replace("srt.utils.numa_utils.init_threads_binding", "numa_index world_size")
def set_up_process(*, numa_index: int, world_size: int) -> None:
    """Shares the cores among this machine's ranks. SGLang would want a NUMA node for each."""
    if "OMP_NUM_THREADS" not in os.environ:
        local_ranks = max(1, world_size // get_parallel().nnodes)
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
    # SGLang compiles a few helpers; that takes minutes here, and graphs already skip Python.
    torch.compiler.set_stance("force_eager")


@Resolution("srt.arg_groups.platform_hook.handle_cpu_backends")
def set_aside(server_args: Any, step: Callable[[Any], None]) -> None:
    """Just before SGLang picks a CPU's attention, which it does only where no flag names one."""
    args, found = resolving_view(server_args), Findings()
    launch = Launch.from_server_args(args)
    changes = repair_cpu_flags(launch, args.speculative_algorithm is not None, found)
    if args.moe_runner_backend not in ("auto", "triton"):
        changes["moe_runner_backend"] = "auto"
        experts = f"--moe-runner-backend {sanitized(args.moe_runner_backend)}"
        found.repaired("backend", f"using torch's experts, not {experts}", remedy="none needed")
    if changes:
        declare_resolution(server_args, NAME, **changes)
    status = status_of(server_args)
    log_findings(status.add(found) if status else found)  # an EAGLE3 launch's check has seen most
    step(server_args)


@Around("srt.configs.hybrid_arch.mambaish_config", "model_config")
def once_for_each_model(original: Callable[[Any], Any], model_config: Any) -> Any:
    """Asking a transformers config a hundred questions takes a third of a millisecond."""
    if "_eagle3_mambaish" not in vars(model_config):
        model_config._eagle3_mambaish = original(model_config)
    return model_config._eagle3_mambaish
