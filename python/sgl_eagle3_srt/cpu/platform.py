"""What SGLang asks a platform for. Imports are late because this loads during `import sglang`."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities, SRTPlatform

from sgl_eagle3.errors import UserError
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.compat.tier import is_live
from sgl_eagle3_srt.cpu.activation import NAME


class PortableCpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities(graph_capture=True)

    def get_device(self, device_id: int | None = 0) -> str:
        return "cpu"  # SGLang's arguments hold the device as text

    def is_pin_memory_available(self, device: object = None) -> bool:
        return False

    def get_torch_profiler_activity_str(self) -> str:
        return "HOST"  # for "CPU", SGLang's profiler by stages would start torch's twice, and crash

    def get_torch_profiler_activity(self) -> Any:
        return torch.profiler.ProfilerActivity.CPU

    def apply_server_args_defaults(self, server_args: Any) -> None:
        _require_hooks(server_args)
        from sgl_eagle3_srt.cpu.defaults import apply_defaults

        apply_defaults(server_args)

    def get_default_attention_backend(self) -> str:
        return NAME

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in ("EAGLE", "EAGLE3")

    def post_load_model(self, model: torch.nn.Module) -> None:
        from sgl_eagle3_srt.cpu.layers import use_kernels

        use_kernels(model)

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        from sgl_eagle3_srt.cpu.cache_ops import CpuKVPool

        return CpuKVPool if kind == "mha" else None

    def get_speculative_cache_locs_fn(self) -> Callable[..., torch.Tensor]:
        from sgl_eagle3_srt.cpu.cache_ops import extend_slots

        return extend_slots

    def get_full_graph_backend_cls(self) -> type:
        from sgl_eagle3_srt.cpu.graph_backend import CpuGraphBackend

        return CpuGraphBackend

    def get_graph_runner_cls(self) -> type:
        from sgl_eagle3_srt.cpu.graph_backend import TargetGraphRunner

        return TargetGraphRunner

    def get_speculative_graph_runner_cls(self, algorithm: str, phase: str) -> type:
        from sglang.srt.speculative import eagle_worker_v2 as eagle

        runners: dict[str, type] = {
            "draft_decode": eagle.EAGLEDraftCudaGraphRunner,
            "draft_extend": eagle.EAGLEDraftExtendCudaGraphRunner,
        }
        return runners[phase]


def _require_hooks(args: Any) -> None:
    if not is_live("cpu"):
        error = UserError(
            "this launch needs the CPU platform's tier, whose hooks are not applied",
            "see the line above, if any; SGLANG_PLUGINS must list sgl_eagle3, and a script "
            "must call sglang.srt.plugins.load_plugins() first. SGL_EAGLE3_CPU=0 turns it off",
        )
        flags.stop(args, error)
