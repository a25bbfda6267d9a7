"""Rules on SGLang's other features: those that rule out drafts, or lookup and the governor.

A server asks again as SGLang resolves its arguments.
"""

from sgl_eagle3.check.backends import repair_cpu_flags
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.findings import Finding, Findings
from sgl_eagle3.launch.settings import Launch

_MOST_SENT = 16  # the width of SGLang's buffer for the head's first candidates
_ADAPTIVE_STEPS = (0, 1, 3, 5, 7)  # in SGLang's own --speculative-adaptive-config

FEATURES = ("lookup", "governor")
EAGLE_FAMILY = ("EAGLE3", "EAGLE", "NEXTN")  # those that SGLang serves with one worker
# Their MTP backends are built for one draft size; SGLang's own adaptive steps avoid them too.
_OF_ONE_SIZE = ("Ernie5_5", "Qwen4Exp")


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


def steers(
    feature: str, launch: Launch, found: Findings | None = None, is_blank: bool = False
) -> bool:
    """Whoever does not get it, despite `on` or a blank head, is told why in `found`."""
    choice = getattr(launch, f"eagle3_{feature}")
    # Both change the decode loop, and have run only on a CPU. A blank head is no use without them.
    is_default = is_blank or launch.device == "cpu" and launch.algorithm == "EAGLE3"
    if choice == "off" or choice == "auto" and not is_default or launch.algorithm == "NONE":
        return False
    obstacle = _obstacle_to_steering(launch, is_governor=feature == "governor")
    if obstacle and (choice == "on" or is_blank) and found is not None:
        message = f"--eagle3-{feature} stays off, since it cannot work with {obstacle}"
        found.warning("not-steered", message, remedy="drop one of the two")
    return not obstacle


def check_blank_head(launch: Launch, found: Findings) -> None:
    """For a launch without the governor. Plain decoding would leave no head to replace."""
    if not launch.has_adaptive_steps:  # there, the server chooses 0 steps
        obstacle = _obstacle_to_steering(launch, is_governor=True) or "--eagle3-governor off"
        found.warning(
            "blank-drafts",
            "this server is slower than a plain one until a learned head is swapped in",
            f"the head is blank, and with {obstacle} no governor leaves its drafts out",
            remedy="record on a plain server, and make the first head with `sgl-eagle3 train`",
        )


def _obstacle_to_steering(launch: Launch, is_governor: bool) -> str | None:
    """A flag that turns another on comes first, since the user typed it."""
    obstacles: dict[str | None, object] = {
        "this version of SGLang": not launch.has_adaptive_tier,
        # SGLang builds another worker than ours, or on some ranks none.
        f"the algorithm {launch.algorithm[:40]}": launch.algorithm not in EAGLE_FAMILY,
        launch.feature_left_to_sglang: launch.feature_left_to_sglang,
        "pipeline parallelism": launch.pp_size > 1,
        # These need the head's probability of every draft token.
        "--speculative-use-block-verification": launch.speculative_use_block_verification,
        "--speculative-use-rejection-sampling": launch.speculative_use_rejection_sampling,
        # A seed's text depends on where each step starts, and so on the clock and other requests.
        "--rl-on-policy-target": launch.rl_on_policy_target,
        "--enable-deterministic-inference": launch.enable_deterministic_inference,
        "--speculative-num-steps 0": launch.speculative_num_steps == 0,
        # Ranks would see other batches than their peers, or decode what they never prefilled.
        "DP attention": launch.attention_groups > 1,
        "disaggregation": launch.is_disaggregated,
    }
    if is_governor:  # something else chooses the draft's size, or is built for one
        obstacles |= {
            "--speculative-adaptive": launch.has_adaptive_steps,
            "--enable-two-batch-overlap": launch.enable_two_batch_overlap,
            "--enable-pdmux": launch.enable_pdmux,
            "--enable-hisparse": launch.enable_hisparse,
            "LoRA": launch.has_lora,
            "this model's MTP layer": launch.mtp_architecture.startswith(_OF_ONE_SIZE),
        }
    return next((name for name, is_given in obstacles.items() if is_given), None)
