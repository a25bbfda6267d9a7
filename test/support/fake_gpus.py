"""A process in which torch reports GPUs, so that SGLang takes its CUDA and ROCm paths.

Only the device's answers about itself are faked, and the kernel packages that need its driver.
"""

import contextlib
import functools
import gc
import logging
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

_MEMORY = 80 << 30
_NEED_A_DRIVER = ["sgl_kernel", "sgl_fa3", "deep_gemm", "deep_ep", "flash_mla"]
_gpus = ["9.0"]


class FakeGpuHost:
    """Imports SGLang once, loads the plugin in a copy, and forks either for each job."""

    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipes, theirs = zip(context.Pipe(), context.Pipe(), strict=True)
        self._process = context.Process(target=_serve_both, args=theirs)
        self._process.start()
        for pipe in theirs:
            pipe.close()

    def run(self, gpus, job, *arguments, plugin):
        """`job(*arguments)` on GPUs such as "9.0 10.0" or "gfx942", with or without the plugin."""
        pipe = self._pipes[plugin]
        pipe.send((gpus.split(), job, arguments))
        result, failure = pipe.recv()
        if failure:
            raise RuntimeError(failure)
        return result

    def close(self):
        for pipe in self._pipes:
            pipe.close()
        self._process.join()


class _InertKernels:
    """Imports the packages that link against the driver as modules that do nothing."""

    def find_spec(self, name, path=None, target=None):
        is_ours = name.partition(".")[0] in _NEED_A_DRIVER
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return mock.MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def _properties(device=None):
    name = _gpus[device if isinstance(device, int) else 0]
    major, minor = (9, 4) if name.startswith("gfx") else map(int, name.split("."))
    return SimpleNamespace(
        name=f"fake {name}",
        major=major,
        minor=minor,
        gcnArchName=f"{name}:sramecc+:xnack-",
        total_memory=_MEMORY,
        multi_processor_count=132,
        is_integrated=False,
    )


def _import_sglang():
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    import msgspec
    import pynvml
    import torch

    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = lambda: len(_gpus)
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_properties = _properties  # capability and name are read from it
    torch.cuda.mem_get_info = lambda device=None: (_MEMORY, _MEMORY)
    pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
    pynvml.nvmlDeviceGetCount = torch.cuda.device_count
    pynvml.nvmlDeviceGetHandleByIndex = _properties
    pynvml.nvmlDeviceGetCudaComputeCapability = lambda gpu: (gpu.major, gpu.minor)
    sys.meta_path.insert(0, _InertKernels())
    # A third of each resolution would go into listing the same fields again.
    msgspec.structs.fields = functools.cache(msgspec.structs.fields)

    import sglang.srt.layers.attention.aiter_backend  # noqa: F401  (it rejects an inert aiter)

    from sgl_eagle3_srt import plugin

    for tier in plugin.wanted(on_cpu=False, is_enabled=True):
        tier.misfit()  # imports all that the plugin hooks, and changes nothing


def _serve_both(stock, with_plugin):
    _import_sglang()
    copy = multiprocessing.get_context("fork").Process(target=_serve, args=(with_plugin, True))
    copy.start()
    with_plugin.close()
    _serve(stock, plugin=False)


def _serve(pipe, plugin):
    from sglang.srt import plugins

    if plugin:
        plugins.load_plugins()
    gc.freeze()  # a collection in a job would copy every page
    with contextlib.suppress(EOFError, BrokenPipeError):
        while request := pipe.recv():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
                job = child.submit(_run, *request)
                error = job.exception()
            pipe.send((None, str(error.__cause__ or error)) if error else (job.result(), None))


def _run(gpus, job, arguments):
    import torch
    from sglang.srt import platforms

    common = sys.modules.get("sglang.srt.utils.device") or sys.modules["sglang.srt.utils.common"]
    _gpus[:] = gpus
    if gpus[0].startswith("gfx"):
        torch.version.cuda, torch.version.hip = None, "7.0.0"
        _NEED_A_DRIVER.append("aiter")
        platforms.current_platform.__class__ = platforms.RocmSRTPlatform
    # These ask nvidia-smi and rocminfo.
    common.get_nvgpu_memory_capacity = common.get_amdgpu_memory_capacity = lambda: _MEMORY >> 20
    for probe in list(vars(common).values()):
        if callable(probe) and hasattr(probe, "cache_clear"):
            probe.cache_clear()
    logging.disable(logging.WARNING)
    return job(*arguments)
