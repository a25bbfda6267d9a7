"""A GPU's launch line on a CPU: the flags that name kernels which a CPU cannot run."""

from typing import Any

from sgl_eagle3.check.backend_table import BACKENDS
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.errors import sanitized

_ATTENTION_FLAGS = (
    *("attention_backend", "prefill_attention_backend", "decode_attention_backend"),
    "speculative_draft_attention_backend",
)
# SGLang's backends that are for some accelerator, and are not in the table.
_ACCELERATED = (
    *("ascend", "cutedsl", "cutlass", "dsa", "dual_chunk", "fa", "flash", "intel_xpu", "nsa"),
    *("tokenspeed", "trtllm", "wave"),
)


def repair_cpu_flags(launch: Launch, drafts: bool, found: Findings) -> dict[str, Any]:
    """The server arguments to change. None leaves a backend to the platform."""
    changes: dict[str, Any] = {}
    for field in _ATTENTION_FLAGS:
        name, flag = getattr(launch, field), f"--{field.replace('_', '-')}"
        if name and (why := _obstacle(name, launch, drafts)):
            changes[field] = None
            found.repaired(
                "backend",
                f"using the CPU's own attention, not {flag} {sanitized(name)}",
                f"{sanitized(name)} {why}",
                remedy="none needed; `sgl-eagle3 check --gpus` judges that flag for your GPUs",
            )
    if drafts and (launch.speculative_eagle_topk or 1) > 1 and (launch.page_size or 1) > 1:
        changes["page_size"] = 1
        found.repaired(
            "backend",
            f"using pages of one token, not {launch.page_size}",
            "the CPU's attention verifies a tree only on those",
            remedy="none needed",
        )
    return changes


def _obstacle(name: str, launch: Launch, drafts: bool) -> str | None:
    backend = BACKENDS.get(name)
    if name == "triton" and launch.interprets_triton:
        return None
    if "cpu" not in backend.vendors if backend else name.startswith(_ACCELERATED):
        return "does not run on a CPU"
    return "cannot verify drafts" if backend and drafts and not backend.drafts else None
