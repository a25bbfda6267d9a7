"""Launches that SGLang refuses with any EAGLE3 head: layouts, and features that take no drafts."""

from sgl_eagle3.check.cpu_flags import repair_cpu_flags
from sgl_eagle3.check.findings import Finding, Findings
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.checkpoint.target import TargetSpec

_MOST_SENT = 16  # the width of SGLang's buffer for the head's first candidates
_ADAPTIVE_STEPS = (0, 1, 3, 5, 7)  # in SGLang's own --speculative-adaptive-config


def check_layout(launch: Launch, found: Findings) -> None:
    if launch.pp_size > 1:
        found.error(
            "layout",
            "SGLang refuses EAGLE3 with pipeline parallelism",
            f"this launch has {launch.pp_size} stages",
            remedy="spread the target with --tp-size instead, or serve without speculation",
        )
    topk = launch.speculative_eagle_topk or 1
    if launch.is_disaggregated and topk > _MOST_SENT:
        found.error(
            "layout",
            f"disaggregation sends at most {_MOST_SENT} candidates from prefill to decode",
            f"this launch has topk {topk}",
            remedy=f"launch both sides with --speculative-eagle-topk {_MOST_SENT} or less",
        )
    if launch.tp_size % launch.attention_groups:
        found.error(
            "layout",
            f"{launch.tp_size} ranks do not divide into {launch.attention_groups} attention groups",
            remedy="make --tp-size a multiple of the data-parallel size of attention",
        )
    if launch.device == "cpu":
        repair_cpu_flags(launch, drafts=True, found=found)


def check_refusals(target: TargetSpec | None, launch: Launch, found: Findings) -> None:
    """Foretells what a server leaves to SGLang's own resolution.

    test/contract/test_check_against_sglang.py puts all of SGLang's flags to both.
    """
    refused = (flags for flags, is_given in _refused(target, launch).items() if is_given)
    if not launch.is_resolving and (flags := next(refused, None)):
        found.append(refused_by_sglang(f"it does not take {flags}"))


def refused_by_sglang(reason: str) -> Finding:
    message = f"SGLang refuses this launch with speculation\n{reason}"
    return Finding("sglang-refuses", "error", message, "change that flag, or serve without a head")


def _refused(target: TargetSpec | None, launch: Launch) -> dict[str, object]:
    has_one_pool = (
        target
        and target.family.attention in ("full", "mla")
        and not (target.has_window or target.family.has_kda)
    )
    unified, hierarchical = launch.enable_unified_memory, launch.enable_hierarchical_cache
    adaptive, steps = launch.has_adaptive_steps, launch.speculative_num_steps
    runners = launch.moe_runner_backend, launch.speculative_moe_runner_backend
    return {
        "--enable-lmcache": launch.enable_lmcache,
        "--enable-kv-cache-sharding": launch.enable_kv_cache_sharding,
        "--enable-layernorm-sp": launch.enable_layernorm_sp,
        "--dwdp-size": launch.dwdp_size > 1,
        "--elastic-ep-reuse-cuda-graph": launch.elastic_ep_reuse_cuda_graph,
        "--enable-return-aux-hidden-states with a head": launch.enable_return_aux_hidden_states,
        "--weight-cache-mode": launch.weight_cache_mode != "off",
        "--enable-hierarchical-cache with --dcp-size": hierarchical and launch.dcp_size > 1,
        "--hicache-storage-key-scheme unified": (
            hierarchical and launch.hicache_storage_key_scheme == "unified"
        ),
        "--enable-unified-memory for a target without sliding or linear layers": (
            unified and has_one_pool
        ),
        "--enable-unified-memory with --enable-hierarchical-cache": unified and hierarchical,
        "--enable-unified-memory with --disaggregation-mode": unified and launch.is_disaggregated,
        "--enable-unified-memory with --disaggregation-decode-retraction-backup host_pool": (
            unified and launch.disaggregation_decode_retraction_backup == "host_pool"
        ),
        "deepep_v2 for the draft, whose backend is --speculative-moe-a2a-backend": (
            (launch.speculative_moe_a2a_backend or launch.moe_a2a_backend) == "deepep_v2"
        ),
        "--speculative-moe-a2a-backend ascend_ops on this device": (
            launch.speculative_moe_a2a_backend == "ascend_ops" and launch.device != "npu"
        ),
        "--attention-backend flex_attention": (  # for other targets, the check replaces it
            launch.attention_backend == "flex_attention"
            and not (target and target.family.has_usual_backends)
        ),
        f"--speculative-adaptive unless --speculative-num-steps is one of {_ADAPTIVE_STEPS}": (
            adaptive
            and not launch.speculative_adaptive_config
            and steps not in (None, *_ADAPTIVE_STEPS)
        ),
        "--speculative-adaptive with --enable-hisparse": adaptive and launch.enable_hisparse,
        "--speculative-adaptive with LoRA": adaptive and launch.has_lora,
        "the MoE runner experimental_sgl_trtllm with LoRA": (
            launch.has_lora and "experimental_sgl_trtllm" in runners
        ),
        "a LoRA runner in --speculative-moe-runner-backend": (runners[1] or "").startswith("lora"),
        "--speculative-draft-sink-size without --speculative-draft-window-size": (
            launch.speculative_draft_sink_size is not None
            and not launch.speculative_draft_window_size
        ),
        "--speculative-use-block-verification on this device": (
            launch.speculative_use_block_verification and not launch.on_gpu
        ),
        "rejection sampling with an accept threshold": (
            launch.rejection_sampling and launch.relaxed_thresholds
        ),
        "rejection sampling with deterministic inference on this device": (
            launch.rejection_sampling and launch.deterministic and not launch.on_gpu
        ),
        "rejection sampling with --enable-watermark": (
            launch.rejection_sampling and launch.enable_watermark and launch.before_sglang_1
        ),
    }
