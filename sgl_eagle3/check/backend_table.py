"""What each attention backend can do, and where. From SGLang's gates, not from measurements."""

import re
from dataclasses import dataclass
from typing import Literal

from sgl_eagle3.launch.settings import Launch

Vendor = Literal["cuda", "rocm", "cpu"]

PORTABLE = "triton"
CPU_ATTENTION = "sgl_eagle3_cpu"
FLASH_ATTENTION = ("fa3", "fa4")


@dataclass(frozen=True)
class Device:
    vendor: Vendor
    generation: int = 0  # the major compute capability, on CUDA

    @classmethod
    def parse(cls, text: str) -> "Device":
        if re.fullmatch(r"rocm|gfx[0-9a-f]+", text):
            return cls("rocm")
        if match := re.fullmatch(r"([1-9][0-9]?)\.[0-9]", text):
            return cls("cuda", int(match[1]))
        raise ValueError(f"{text!r} is no compute capability, such as 9.0, nor gfx942 or rocm")

    def __str__(self) -> str:
        return f"SM {self.generation}.x" if self.vendor == "cuda" else "ROCm"


@dataclass(frozen=True)
class Needs:
    sinks: bool = False
    window: bool = False
    tree: bool = False
    page_size: int = 1
    deterministic: bool = False
    kv_dtype: str = "auto"
    prefill: bool = True  # false for a backend that only decodes
    head_dim: int | None = None  # None when unknown
    # A head with a window that drafts two steps or more, on an SGLang before 1.0.1.
    windowed_steps: bool = False
    windowed_masks: bool = False  # a target with a window that verifies, on such an SGLang


@dataclass(frozen=True, kw_only=True)
class Backend:
    vendors: tuple[Vendor, ...] = ("cuda",)
    generations: tuple[int, ...] | None = None  # None: any
    kernel: str | None = None  # the package that it imports
    sinks: bool = True
    window: bool = True
    drafts: bool = True  # verify, draft decode and draft extend
    trees: bool = True
    paged_trees: bool = False  # trees with pages of more than one token
    windowed_steps: bool = True
    deterministic: bool = True
    refused_kv_dtypes: tuple[str, ...] = ()


_SM100 = Device("cuda", 10)
_PLAIN_ONLY = Backend(
    vendors=("cuda", "rocm", "cpu"), sinks=False, window=False, drafts=False, trees=False
)
BACKENDS = {
    "triton": Backend(vendors=("cuda", "rocm"), kernel="triton", paged_trees=True),
    "fa3": Backend(
        generations=(8, 9), kernel="sgl_kernel", paged_trees=True, refused_kv_dtypes=("fp8_e5m2",)
    ),
    "fa4": Backend(),
    # SGLang moves the page size to one that this backend takes. It drafts through flashinfer's.
    "trtllm_mha": Backend(
        generations=(9, 10, 12),
        kernel="flashinfer",
        trees=False,
        windowed_steps=False,
        deterministic=False,
    ),
    "flashinfer": Backend(kernel="flashinfer", sinks=False, paged_trees=True, windowed_steps=False),
    "aiter": Backend(vendors=("rocm",), kernel="aiter", trees=False, deterministic=False),
    "intel_amx": Backend(vendors=("cpu",), kernel="sgl_kernel", deterministic=False),
    "torch_native": _PLAIN_ONLY,
    "flex_attention": _PLAIN_ONLY,
    "hpc_ops": _PLAIN_ONLY,
}
# Outside the table, SGLang lets only these serve GPT-OSS.
_OTHERS_WITH_SINKS = ("ascend", "intel_xpu")


def devices_of(launch: Launch) -> frozenset[Device]:
    return frozenset(map(Device.parse, launch.gpus))


def obstacle(
    name: str, needs: Needs, devices: frozenset[Device], kernels: frozenset[str]
) -> str | None:
    """Why backend `name` cannot serve; None if it can, or if it is not in the table."""
    backend = BACKENDS.get(name)
    if needs.sinks and not (backend.sinks if backend else name in _OTHERS_WITH_SINKS):
        return "has no attention sinks, which GPT-OSS needs"
    if backend is None:
        return None
    for device in sorted(devices, key=str):
        gated = backend.generations is not None and device.generation not in backend.generations
        if device.vendor not in backend.vendors or gated:
            return f"does not run on {device}"
    faults = {
        f"needs the {backend.kernel} package, which is not installed": (
            backend.kernel is not None and backend.kernel not in kernels
        ),
        "cannot verify drafts": not backend.drafts,
        "has no sliding window": needs.window and not backend.window,
        "cannot draft with a window before SGLang 1.0.1": (
            needs.windowed_steps and not backend.windowed_steps
        ),
        "cannot verify drafts in a sliding window before SGLang 1.0.1": (
            needs.windowed_masks and name == "flashinfer"
        ),
        f"has no kernel for attention heads of size {needs.head_dim}": (
            not _has_kernel(name, needs.head_dim, devices)
        ),
        "cannot verify a tree (topk above 1)": needs.tree and not backend.trees,
        f"cannot verify a tree with page size {needs.page_size}": (
            needs.tree and needs.page_size > 1 and not backend.paged_trees
        ),
        "is not deterministic": needs.deterministic and not backend.deterministic,
        f"cannot read an {needs.kv_dtype} KV cache": needs.kv_dtype in backend.refused_kv_dtypes,
        "cannot prefill with an fp8_e4m3 KV cache on SM 12.x": (
            (name, needs.kv_dtype) == ("trtllm_mha", "fp8_e4m3")
            and needs.prefill
            and Device("cuda", 12) in devices
        ),
    }
    return next((fault for fault, present in faults.items() if present), None)


def _has_kernel(name: str, head_dim: int | None, devices: frozenset[Device]) -> bool:
    """By the gates of SGLang 1.0.1. Earlier versions launch the same kernels without asking."""
    if head_dim is None:
        return True
    if name == "flashinfer":
        return head_dim % (64 if head_dim <= 256 else 256) == 0
    if name == "trtllm_mha" and _SM100 in devices:
        return head_dim in (64, 128, 256, 512)
    if name == "fa4" and _SM100 in devices:
        return head_dim == 256 or head_dim <= 128 and head_dim % 8 == 0
    return True


def upstream_default(launch: Launch, *, sinks: bool, head_dim: int | None) -> str:
    """What SGLang picks: by the first GPU, and by the flags before any default tree is in them."""
    device = Device.parse(launch.gpus[0])
    candidates = _upstream_candidates(device, launch, sinks)
    if launch.before_sglang_1:
        return candidates[0]
    fitting = (name for name in candidates if _has_kernel(name, head_dim, frozenset({device})))
    return next(fitting, PORTABLE)


def _upstream_candidates(device: Device, launch: Launch, sinks: bool) -> tuple[str, ...]:
    if launch.deterministic and not sinks:
        if device.vendor == "rocm" and not launch.before_sglang_1:
            return (PORTABLE,)
        return ("flashinfer",) if device.generation in (10, 12) else ("fa3",)
    if device.vendor == "rocm":
        return ("aiter",)
    if sinks:
        return ({9: "fa3", 10: "trtllm_mha"}.get(device.generation, PORTABLE),)
    topk = launch.speculative_eagle_topk
    plain_chain = topk == 1 and (launch.page_size or 1) == 1
    if device.generation == 9 and (plain_chain or topk is None):
        return ("fa3",)
    if device == _SM100 and plain_chain:
        return ("trtllm_mha", "fa4")
    return ("flashinfer",)
