"""Rules on the target's attention backends: SGLang's own choice, unless a rank cannot run it."""

from dataclasses import dataclass, replace
from typing import Any

from sgl_eagle3.check.backend_table import (
    BACKENDS,
    FLASH_ATTENTION,
    PORTABLE,
    Device,
    Needs,
    devices_of,
    obstacle,
    upstream_default,
)
from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import Findings
from sgl_eagle3.launch.settings import Launch

SHARED, PREFILL, DECODE = (f"{phase}attention_backend" for phase in ("", "prefill_", "decode_"))
DRAFT = "draft_attention_backend"
# With any other, SGLang has reasons of its own for its choice.
_USUAL_KV_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3")

# SGLang's backends that are for some accelerator, and are not in the table.
_ACCELERATED = (
    *("ascend", "cutedsl", "cutlass", "dsa", "dual_chunk", "fa", "flash", "intel_xpu", "nsa"),
    *("tokenspeed", "trtllm", "wave"),
)


@dataclass(frozen=True)
class Backends:
    """As in the Plan."""

    attention_backend: str | None = None
    prefill_attention_backend: str | None = None
    decode_attention_backend: str | None = None
    changed_backends: tuple[str, ...] = ()


def phases(backends: Backends | Plan | Launch) -> tuple[str | None, str | None]:
    """The backends that prefill and decode."""
    shared = backends.attention_backend
    return backends.prefill_attention_backend or shared, backends.decode_attention_backend or shared


def changed_arguments(backends: Backends | Plan) -> dict[str, str]:
    """What a server must be told, by the names of ServerArgs."""
    return {
        f"speculative_{name}" if name == DRAFT else name: getattr(backends, name)
        for name in backends.changed_backends
    }


def choose_backends(
    launch: Launch,
    *,
    sinks: bool,
    topk: int,
    found: Findings,
    head_dim: int | None = None,
    window: bool = False,
) -> Backends:
    """The user's choice if it works, else SGLang's default if that works, else triton."""
    if not launch.on_gpu:
        return Backends()
    needs = Needs(
        sinks=sinks,
        window=sinks or window,
        windowed_masks=window and launch.before_sglang_1,
        tree=topk > 1,
        page_size=launch.page_size or 1,
        deterministic=launch.deterministic,
        kv_dtype=launch.kv_cache_dtype,
        head_dim=head_dim,
    )
    return _Chooser(launch, needs, found).choose()


def report_no_backend(found: Findings, *reasons: str) -> None:
    found.error(
        "backend",
        "no attention backend suits this launch",
        *reasons,
        remedy=f"install {PORTABLE}, or choose one with --attention-backend",
    )


class _Chooser:
    def __init__(self, launch: Launch, needs: Needs, found: Findings) -> None:
        self._launch = launch
        self._needs = needs
        self._found = found
        self._devices = devices_of(launch)
        self._changed: list[str] = []

    def choose(self) -> Backends:
        needs, decoding = self._needs, replace(self._needs, prefill=False)
        prefill, decode = self._vet(PREFILL, needs), self._vet(DECODE, decoding)
        if prefill and decode:
            shared = self._beside(prefill, decode)
        else:
            shared = self._vet(SHARED, decoding if prefill else needs)
            shared = shared or self._default(is_split=bool(prefill or decode))
        backends = Backends(shared, prefill, decode, tuple(self._changed))
        return _match_sink_dtype(backends, self._found) if needs.sinks else backends

    def _vet(self, field: str, needs: Needs) -> str | None:
        asked: str | None = getattr(self._launch, field)
        if asked is None or (why := self._obstacle(asked, needs)) is None:
            return asked
        choice, _ = self._best()
        remedy = f"launch with --{field.replace('_', '-')} {choice}"
        return self._change(field, choice, f"{sanitized(asked)} {why}", remedy)

    def _default(self, is_split: bool) -> str | None:
        needs = self._needs
        choice, reason = self._best()
        if not self._devices and not (needs.window and needs.tree or needs.sinks and is_split):
            return None
        if needs.sinks and is_split:
            reason = "beside a flag for one phase, SGLang gives GPT-OSS no backend for the other"
        elif not self._devices:
            reason = "no other backend is known to verify a tree in a sliding window"
        if reason or self._obstacle(choice, needs):
            remedy = f"none needed; --attention-backend {choice} does the same"
            return self._change(SHARED, choice, reason or "it is the default here", remedy)
        return choice if needs.sinks or needs.kv_dtype in _USUAL_KV_DTYPES else None

    def _beside(self, prefill: str, decode: str) -> str | None:
        """Neither phase uses --attention-backend, but some of SGLang's gates read only that."""
        needs, asked = self._needs, self._launch.attention_backend
        unused = asked or (self._upstream_default() if self._devices else None)
        if unused is None or prefill == decode and not asked:
            return asked
        gates = Needs(tree=needs.tree, page_size=needs.page_size, deterministic=needs.deterministic)
        why = obstacle(unused, gates, frozenset(), self._launch.kernels)
        if needs.sinks and unused == "trtllm_mha" and unused not in (prefill, decode):
            why = why or "would set the dtype of the sinks"
        if why is None:
            return asked
        self._found.repaired(
            "backend",
            f"setting --attention-backend to {sanitized(decode)}, as for decoding",
            f"no phase uses {sanitized(unused)}, but SGLang looks at it, and it {why}",
            remedy=f"none needed; --attention-backend {sanitized(decode)} does the same",
        )
        self._changed.append(SHARED)
        return decode

    def _best(self) -> tuple[str, str | None]:
        """A backend, and the reason if it is not SGLang's own default."""
        if not self._devices:
            return PORTABLE, None
        needs, default = self._needs, self._upstream_default()
        why = self._obstacle(default, needs)
        if why is None and needs.window and needs.tree:
            why = "is not known to verify a tree rightly with a sliding window or sinks"
        if why is None or default == PORTABLE:
            return default, None
        first = Device.parse(self._launch.gpus[0])
        return PORTABLE, f"SGLang's default on {first}, {default}, {why}"

    def _upstream_default(self) -> str:
        needs = self._needs
        return upstream_default(self._launch, sinks=needs.sinks, head_dim=needs.head_dim)

    def _change(self, field: str, choice: str, reason: str, remedy: str) -> str:
        if why := self._obstacle(choice, self._needs):
            report_no_backend(self._found, reason, f"{choice} {why}")
        else:
            self._found.repaired("backend", f"using {choice} attention", reason, remedy=remedy)
        self._changed.append(field)
        return choice

    def _obstacle(self, name: str, needs: Needs) -> str | None:
        return obstacle(name, needs, self._devices, self._launch.kernels)


def _match_sink_dtype(backends: Backends, found: Findings) -> Backends:
    """SGLang stores the sinks as trtllm_mha needs them only if --attention-backend names it."""
    prefill, decode = phases(backends)
    if "trtllm_mha" not in (prefill, decode):
        return backends
    if prefill in FLASH_ATTENTION or decode in FLASH_ATTENTION:
        found.warning(
            "backend-sinks",
            "trtllm_mha needs float32 sinks and FlashAttention bfloat16, but the model has one set",
            remedy="use one backend for both phases, with --attention-backend",
        )
    elif prefill and decode and backends.attention_backend != "trtllm_mha":
        found.repaired(
            "backend-sinks",
            "keeping the sinks in float32, as trtllm_mha needs them",
            remedy="none needed; adding --attention-backend trtllm_mha does the same",
        )
        return Backends("trtllm_mha", prefill, decode, (SHARED, PREFILL, DECODE))
    return backends


def repair_cpu_flags(launch: Launch, drafts: bool, found: Findings) -> dict[str, Any]:
    """What to change so that a GPU's launch runs on a CPU. None is the platform's backend."""
    changes: dict[str, Any] = {}
    for field in (SHARED, PREFILL, DECODE, f"speculative_{DRAFT}"):
        name, flag = getattr(launch, field), f"--{field.replace('_', '-')}"
        if name and (why := _obstacle_on_cpu(name, launch, drafts)):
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


def _obstacle_on_cpu(name: str, launch: Launch, drafts: bool) -> str | None:
    backend = BACKENDS.get(name)
    if name == "triton" and launch.interprets_triton:
        return None
    if "cpu" not in backend.vendors if backend else name.startswith(_ACCELERATED):
        return "does not run on a CPU"
    return "cannot verify drafts" if backend and drafts and not backend.drafts else None
