"""Between SGLang's arguments and the check: a Launch from them, and decisions back into them."""

from importlib.util import find_spec
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from sgl_eagle3.check import Launch
from sgl_eagle3.launch.settings import STEERING, USUAL_KERNELS, tree_window_switch
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.compat.tier import SGLANG_VERSION, is_live

_FOR_EXACT_REPLIES = ("corrections", "speculative")


def launch_of(server_args: Any) -> Launch:
    """As far as SGLang has resolved it."""
    args = resolving_view(server_args)
    return Launch.from_server_args(
        args,
        gpus=local_gpus(args),
        kernels=frozenset(name for name in USUAL_KERNELS if find_spec(name)),
        corrects_tree_window=is_live("triton_window") and tree_window_switch(args.device),
        takes_recommended_window=False,  # until resolved.py has seen the final backends
        sglang_version=SGLANG_VERSION,
        is_resolving=True,
        missing_tiers=tuple(name for name in _FOR_EXACT_REPLIES if not is_live(name)),
        has_adaptive_tier=is_live("adaptive"),
        **{name: flags.choice(server_args, name.removeprefix("eagle3_")) for name in STEERING},
        # As typed: by now SGLang has copied --quantization over it.
        speculative_draft_model_quantization=server_args.speculative_draft_model_quantization,
    )


def launch_is_eagle3(server_args: Any) -> bool:
    """With --enable-return-aux-hidden-states and no head, that name stands only for the taps."""
    args = resolving_view(server_args)
    only_taps = args.enable_return_aux_hidden_states and not args.speculative_draft_model_path
    return (args.speculative_algorithm or "").upper() == "EAGLE3" and not only_taps


def declare(server_args: Any, **arguments: Any) -> None:
    declare_resolution(server_args, "sgl_eagle3", **arguments)


def local_gpus(args: Any) -> tuple[str, ...]:
    """Those that this node's backends must suit, in the terms of `Launch.gpus`."""
    if args.device != "cuda":
        return ()
    ranks = range(max(1, args.tp_size // args.nnodes) * args.dp_size)
    taken = {args.base_gpu_id + rank * args.gpu_id_step for rank in ranks}
    # SGLang's gates ask the first GPU, whether or not a rank takes it.
    ids = [index for index in sorted(taken | {0}) if index < torch.cuda.device_count()]
    if torch.version.hip:
        return tuple(torch.cuda.get_device_properties(i).gcnArchName.split(":")[0] for i in ids)
    # NVML spares the launcher from initialising CUDA, but numbers unlike GPUs in another order.
    if len(kinds := _kinds_by_nvml()) == 1:
        return tuple(kinds) * len(ids)
    return tuple("{}.{}".format(*torch.cuda.get_device_capability(i)) for i in ids)


def _kinds_by_nvml() -> set[str]:
    """The compute capabilities in this machine; none if NVML cannot say."""
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            return {"{}.{}".format(*pynvml.nvmlDeviceGetCudaComputeCapability(g)) for g in gpus}
        finally:
            pynvml.nvmlShutdown()
    except Exception:
        return set()
