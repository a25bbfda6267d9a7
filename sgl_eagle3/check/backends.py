"""Choose attention backends that every rank can run: for the target, and for the draft."""

from dataclasses import dataclass, replace

from sgl_eagle3.check.backend_table import Device, Needs, obstacle, upstream_default
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import TREE_WINDOW, Launch
from sgl_eagle3.errors import shown

PORTABLE = "triton"
_FLASH = ("fa3", "fa4")
# With any other, SGLang has reasons of its own for its choice.
_USUAL_KV_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3")


@dataclass(frozen=True)
class Backends:
    """None leaves that flag as it is."""

    attention_backend: str | None = None
    prefill_attention_backend: str | None = None
    decode_attention_backend: str | None = None
    draft_attention_backend: str | None = None


def choose_backends(launch: Launch, *, sinks: bool, topk: int, found: Findings) -> Backends:
    """The user's choice if it works, else SGLang's default if that works, else triton."""
    needs = Needs(
        sinks=sinks,
        window=sinks,
        tree=topk > 1,
        page_size=launch.page_size or 1,
        deterministic=launch.enable_deterministic_inference,
        kv_dtype=launch.kv_cache_dtype,
    )
    if launch.device not in (None, "cuda"):
        if sinks:
            split = launch.prefill_attention_backend, launch.decode_attention_backend
            _warn_of_verify_faults(Backends(launch.attention_backend, *split), needs, launch, found)
        return Backends()
    chooser = _Chooser(launch, needs, found)
    decoding = replace(needs, prefill=False)
    prefill = chooser.vet("--prefill-attention-backend", launch.prefill_attention_backend, needs)
    decode = chooser.vet("--decode-attention-backend", launch.decode_attention_backend, decoding)
    if prefill and decode:
        # Neither phase uses it, but SGLang's gate for paged trees reads only this flag.
        shared = decode if launch.attention_backend or needs.tree else None
    else:
        unsplit = decoding if prefill else needs
        shared = chooser.vet("--attention-backend", launch.attention_backend, unsplit)
        shared = shared or chooser.default()
    backends = Backends(shared, prefill, decode)
    if sinks:
        backends = _match_sink_dtype(backends, found)
        _warn_of_verify_faults(backends, needs, launch, found)
    asked = launch.speculative_draft_attention_backend
    drafting = replace(needs, sinks=False, window=False, deterministic=False)
    draft = chooser.vet("--speculative-draft-attention-backend", asked, drafting)
    # With split flags, SGLang gives each phase of the draft that phase's backend.
    return replace(
        backends, draft_attention_backend=draft or (None if prefill or decode else shared)
    )


class _Chooser:
    def __init__(self, launch: Launch, needs: Needs, found: Findings) -> None:
        self._launch = launch
        self._needs = needs
        self._found = found
        self._devices = frozenset(Device.parse(gpu) for gpu in launch.gpus)

    def vet(self, flag: str, asked: str | None, needs: Needs) -> str | None:
        if asked is None or (why := self._obstacle(asked, needs)) is None:
            return asked
        choice, _ = self._best()
        self._settle(choice, f"{shown(asked)} {why}", f"launch with {flag} {choice}")
        return choice

    def default(self) -> str | None:
        if not self._devices:
            return self._for_unknown_hardware()
        choice, reason = self._best()
        if reason or self._obstacle(choice, self._needs):
            remedy = f"none needed; --attention-backend {choice} does the same"
            self._settle(choice, reason or "it is the default here", remedy)
        elif self._needs.kv_dtype not in _USUAL_KV_DTYPES and not self._needs.sinks:
            return None
        return choice

    def _for_unknown_hardware(self) -> str | None:
        if not (self._needs.sinks and self._needs.tree):
            return None
        reason = "no other backend is known to verify a GPT-OSS tree"
        self._settle(PORTABLE, reason, f"none needed; --attention-backend {PORTABLE} does the same")
        return PORTABLE

    def _best(self) -> tuple[str, str | None]:
        """A backend, and the reason if it is not SGLang's own default."""
        if not self._devices:
            return PORTABLE, None
        if len(self._devices) > 1:
            return PORTABLE, f"the ranks differ: {', '.join(sorted(map(str, self._devices)))}"
        needs, (device,) = self._needs, self._devices
        plain_chain = not needs.tree and needs.page_size == 1
        topk_given = self._launch.speculative_eagle_topk is not None
        default = upstream_default(device, needs, plain_chain, topk_given)
        why = self._obstacle(default, needs)
        if why is None and needs.sinks and needs.tree and default in _FLASH:
            why = "is suspected of counting GPT-OSS's sinks twice in a tree"
        if why is None or default == PORTABLE:
            return default, None
        return PORTABLE, f"SGLang's default on {device}, {default}, {why}"

    def _settle(self, choice: str, reason: str, remedy: str) -> None:
        if why := self._obstacle(choice, self._needs):
            self._found.error(
                "backend",
                "no attention backend suits this launch",
                reason,
                f"{choice} {why}",
                remedy=f"install {PORTABLE}, or choose one with --attention-backend",
            )
        else:
            self._found.repaired("backend", f"using {choice} attention", reason, remedy=remedy)

    def _obstacle(self, name: str, needs: Needs) -> str | None:
        return obstacle(name, needs, self._devices, self._launch.kernels)


def _phases(backends: Backends) -> tuple[str | None, str | None]:
    shared = backends.attention_backend
    return backends.prefill_attention_backend or shared, backends.decode_attention_backend or shared


def _match_sink_dtype(backends: Backends, found: Findings) -> Backends:
    """SGLang stores the sinks as trtllm_mha needs them only if --attention-backend names it."""
    prefill, decode = _phases(backends)
    if "trtllm_mha" not in (prefill, decode):
        return backends
    if prefill in _FLASH or decode in _FLASH:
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
        return Backends("trtllm_mha", prefill, decode)
    return backends


def _warn_of_verify_faults(
    backends: Backends, needs: Needs, launch: Launch, found: Findings
) -> None:
    used = set(_phases(backends))
    if needs.tree and used.intersection(_FLASH):
        found.warning(
            "tree-sinks",
            "FlashAttention may count GPT-OSS's attention sinks twice when it verifies a tree",
            "that would change the output",
            remedy=f"launch with --speculative-eagle-topk 1, or --attention-backend {PORTABLE}",
        )
    if PORTABLE not in used or launch.corrects_tree_window:
        return
    if needs.deterministic:
        found.warning(
            "tree-window",
            "triton's deterministic kernel misreads the draft's mask in GPT-OSS's sliding window",
            "once a request outgrows the window, the output can differ from the target's",
            remedy=f"drop --enable-deterministic-inference, or correct it with {TREE_WINDOW}=1",
        )
    elif needs.tree:
        found.warning(
            "tree-window",
            "triton places GPT-OSS's sliding window by a draft token's slot, not its depth",
            "with a tree, the output can differ from the target's",
            remedy=f"launch with --speculative-eagle-topk 1, or correct it with {TREE_WINDOW}=1",
        )
