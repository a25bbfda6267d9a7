"""Whether lookup and the governor are on."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view

from sgl_eagle3.check.findings import Findings
from sgl_eagle3_srt.base import flags
from sgl_eagle3_srt.compat.tier import is_live
from sgl_eagle3_srt.compat.versions import was_given


def is_wanted(feature: str, server_args: Any) -> bool:
    """Both change the decode loop, and have run only on a CPU."""
    choice = flags.choice(server_args, feature)
    return choice == "on" or choice == "auto" and resolving_view(server_args).device == "cpu"


def can_run(feature: str, server_args: Any, found: Findings) -> bool:
    """By the final arguments. A flag that turns another on comes first, since the user typed it."""
    args, is_governor = resolving_view(server_args), feature == "governor"
    obstacles = {
        "this version of SGLang": not is_live("adaptive"),
        # These need the head's probability of every draft token.
        "--speculative-use-block-verification": args.speculative_use_block_verification,
        "--speculative-use-rejection-sampling": args.speculative_use_rejection_sampling,
        # A seed's text depends on where each step starts, and so on the clock and other requests.
        "--rl-on-policy-target": args.rl_on_policy_target,
        "--enable-deterministic-inference": args.enable_deterministic_inference,
        "--speculative-num-steps 0": args.speculative_num_steps == 0,
        # Ranks would see other batches than their peers, or decode what they never prefilled.
        "DP attention": args.attn_dp_size > 1,
        "disaggregation": args.disaggregation_mode != "null",
        "--speculative-adaptive": is_governor and args.speculative_adaptive,
        "--enable-two-batch-overlap": is_governor and args.enable_two_batch_overlap,
        "--enable-pdmux": is_governor and was_given(args, "enable_pdmux"),
        "LoRA": is_governor and (args.enable_lora or args.lora_paths),
    }
    obstacle = next((flag for flag, is_given in obstacles.items() if is_given), None)
    if obstacle and flags.choice(server_args, feature) == "on":
        message = f"--eagle3-{feature} stays off, since it cannot work with {obstacle}"
        found.warning("not-steered", message, remedy="drop one of the two")
    return not obstacle
