"""`Launch`: the flags, variables and hardware of a launch that bear on a draft."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from sgl_eagle3.variables import switch

USUAL_KERNELS = frozenset({"flashinfer", "sgl_kernel", "triton", "aiter"})
TREE_WINDOW = "SGL_EAGLE3_TREE_WINDOW"
RECOMMENDED_WINDOW = "SGL_EAGLE3_RECOMMENDED_WINDOW"
STEERING = {"eagle3_lookup": "SGL_EAGLE3_LOOKUP", "eagle3_governor": "SGL_EAGLE3_GOVERNOR"}
SIMULATED_ACCEPTS = "SGLANG_SIMULATE_ACC_LEN"
RUST_SERVER = "SGLANG_RUST_SERVER"
_INTERPRET = "TRITON_INTERPRET"
# All that `environment_fields` reads.
VARIABLES = (
    *(TREE_WINDOW, RECOMMENDED_WINDOW, *STEERING.values()),
    *(SIMULATED_ACCEPTS, RUST_SERVER, _INTERPRET),
)
_TRUE_TO_SGLANG = ("1", "true", "yes", "y")


def environment_fields(environment: Mapping[str, str], device: str | None) -> dict[str, Any]:
    """What a server's variables say about its Launch. A flag overrules its variable."""
    found: dict[str, Any] = {
        "corrects_tree_window": tree_window_switch(device, environment),
        "takes_recommended_window": switch(RECOMMENDED_WINDOW, environment) is not False,
        "has_rust_server": environment.get(RUST_SERVER, "").lower() in _TRUE_TO_SGLANG,
        "interprets_triton": environment.get(_INTERPRET) == "1",
    }
    for name, variable in STEERING.items():
        if (is_on := switch(variable, environment)) is not None:
            found[name] = "on" if is_on else "off"
    with contextlib.suppress(KeyError, ValueError):  # SGLang, too, ignores what is no number
        found["simulated_accept_length"] = float(environment[SIMULATED_ACCEPTS])
    return found


def tree_window_switch(device: str | None, environment: Mapping[str, str] | None = None) -> bool:
    """Whether to correct triton's window. CUDA and ROCm opt in, as it has never run there."""
    asked = switch(TREE_WINDOW, environment)
    return device not in (None, "cuda") if asked is None else asked


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Fields carry the names of SGLang's ServerArgs and our flags, except for the last group."""

    speculative_algorithm: str | None = "EAGLE3"
    speculative_num_steps: int | None = None
    speculative_eagle_topk: int | None = None
    speculative_num_draft_tokens: int | None = None
    speculative_adaptive: bool = False
    speculative_adaptive_config: str | None = None
    speculative_accept_threshold_single: float = 1.0
    speculative_accept_threshold_acc: float = 1.0
    speculative_use_rejection_sampling: bool = False
    speculative_use_block_verification: bool = False
    speculative_token_map: str | None = None
    speculative_draft_window_size: int | None = None
    speculative_draft_sink_size: int | None = None
    enable_return_aux_hidden_states: bool = False
    enable_multi_layer_eagle: bool = False

    revision: str | None = None
    speculative_draft_model_revision: str | None = None
    download_dir: str | None = None
    load_format: str = "auto"
    speculative_draft_load_format: str | None = None
    json_model_override_args: str = "{}"
    decrypted_draft_config_file: str | None = None

    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    speculative_draft_kv_cache_dtype: str | None = None
    quantization: str | None = None
    speculative_draft_model_quantization: str | None = None
    context_length: int | None = None
    max_running_requests: int | None = None

    device: str | None = None  # None means cuda
    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1
    attn_dp_size: int = 1
    attn_cp_size: int = 1
    enable_dp_attention: bool = False
    disaggregation_mode: str = "null"
    elastic_ep_backend: str | None = None

    page_size: int | None = None
    attention_backend: str | None = None
    prefill_attention_backend: str | None = None
    decode_attention_backend: str | None = None
    speculative_draft_attention_backend: str | None = None
    linear_attn_backend: str | None = None
    linear_attn_decode_backend: str | None = None
    linear_attn_verify_backend: str | None = None
    enable_linear_replayssm_spec: bool = False
    enable_deterministic_inference: bool = False
    rl_on_policy_target: str | None = None
    enable_mixed_chunk: bool = False
    grammar_backend: str | None = None
    grpc_mode: bool = False
    smg_grpc_mode: bool = False

    # SGLang refuses some uses of these with speculation.
    dcp_size: int = 1
    dwdp_size: int = 1
    enable_hierarchical_cache: bool = False
    hicache_storage_key_scheme: str | None = None
    enable_lmcache: bool = False
    enable_unified_memory: bool = False
    enable_kv_cache_sharding: bool = False
    enable_layernorm_sp: bool = False
    enable_watermark: bool = False
    elastic_ep_reuse_cuda_graph: bool = False
    weight_cache_mode: str = "off"
    disaggregation_decode_retraction_backup: str | None = None
    moe_a2a_backend: str | None = None
    speculative_moe_a2a_backend: str | None = None
    moe_runner_backend: str | None = None
    speculative_moe_runner_backend: str | None = None

    eagle3_lookup: str = "auto"
    eagle3_governor: str = "auto"
    enable_two_batch_overlap: bool = False
    enable_pdmux: bool = False
    enable_hisparse: bool = False
    enable_lora: bool = False
    lora_paths: list[str] | None = field(default=None, hash=False)

    # Per rank, or one for all: a compute capability ("9.0") or a ROCm name ("gfx942", "rocm").
    # Empty when unknown.
    gpus: tuple[str, ...] = ()
    kernels: frozenset[str] = USUAL_KERNELS  # those that are installed, by import name
    corrects_tree_window: bool = False  # whether tree verification places the window by depth
    takes_recommended_window: bool = True
    interprets_triton: bool = False
    has_rust_server: bool = False
    simulated_accept_length: float = 0  # off unless it is above 0
    has_adaptive_tier: bool = True  # whether lookup and the governor fit the installed SGLang
    missing_tiers: tuple[str, ...] = ()  # of those that exact replies need
    # In a server: SGLang says what it refuses, and exactness waits for the final backends.
    is_resolving: bool = False
    mtp_architecture: str = ""  # the target's, once a server has read its config
    sglang_version: tuple[int, ...] = (0, 5, 23)  # the oldest that is tested has the most faults

    @classmethod
    def from_server_args(cls, server_args: object, **given: Any) -> "Launch":
        """Take what `server_args` has set, so that any version of SGLang will do."""
        values = ((each.name, getattr(server_args, each.name, None)) for each in fields(cls))
        found: dict[str, Any] = {name: value for name, value in values if value is not None}
        return cls(**environment_fields(os.environ, found.get("device")) | found | given)

    @property
    def algorithm(self) -> str:
        return (self.speculative_algorithm or "EAGLE3").upper()

    @property
    def deterministic(self) -> bool:
        return self.enable_deterministic_inference or self.rl_on_policy_target is not None

    @property
    def rejection_sampling(self) -> bool:
        """SGLang turns it on for block verification."""
        return self.speculative_use_rejection_sampling or self.speculative_use_block_verification

    @property
    def has_adaptive_steps(self) -> bool:
        """SGLang drops that flag for a tree, and beside some features."""
        is_dropped = self.attention_groups > 1 or self.enable_two_batch_overlap
        is_dropped |= self.enable_multi_layer_eagle or (self.speculative_eagle_topk or 1) > 1
        return self.speculative_adaptive and not is_dropped

    @property
    def relaxed_thresholds(self) -> list[str]:
        """The flags that let verification accept more than the target's distribution allows."""
        names = ("speculative_accept_threshold_single", "speculative_accept_threshold_acc")
        return [f"--{name.replace('_', '-')}" for name in names if getattr(self, name) != 1]

    @property
    def has_lora(self) -> bool:
        return self.enable_lora or bool(self.lora_paths)

    @property
    def before_sglang_1(self) -> bool:
        return self.sglang_version < (1, 0, 1)

    @property
    def attention_groups(self) -> int:
        """Above 1 under DP attention, in either of SGLang's spellings."""
        is_old_spelling = self.enable_dp_attention and self.attn_dp_size == 1
        return self.dp_size if is_old_spelling else self.attn_dp_size

    @property
    def draft_tp_size(self) -> int:
        """Under DP attention the draft is sharded over one attention group, not over all ranks."""
        return max(1, self.tp_size // (self.attention_groups * self.attn_cp_size))

    @property
    def is_disaggregated(self) -> bool:
        return self.disaggregation_mode != "null"

    @property
    def feature_left_to_sglang(self) -> str | None:
        """Where our worker cannot run, or ranks come and go and so cannot vote."""
        features = {
            "elastic expert parallelism": self.elastic_ep_backend,
            "multi-layer EAGLE": self.enable_multi_layer_eagle,
            "an encrypted draft config": self.decrypted_draft_config_file,
        }
        return next((feature for feature, is_on in features.items() if is_on), None)

    @property
    def on_gpu(self) -> bool:
        """CUDA or ROCm."""
        return self.device in (None, "cuda")

    @property
    def on_rocm(self) -> bool:
        return any(gpu.startswith(("gfx", "rocm")) for gpu in self.gpus)
