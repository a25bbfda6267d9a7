"""The GPUs that this node's backends must suit, in the terms of `Launch.gpus`."""

from typing import Any

import torch


def local_gpus(args: Any) -> tuple[str, ...]:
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
