"""Whether lookup and the governor run. A server asks again as SGLang resolves its arguments."""

from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import Launch

FEATURES = ("lookup", "governor")
EAGLE_FAMILY = ("EAGLE3", "EAGLE", "NEXTN")  # those that SGLang serves with one worker
# Their MTP backends are built for one draft size; SGLang's own adaptive steps avoid them too.
_OF_ONE_SIZE = ("Ernie5_5", "Qwen4Exp")


def steers(feature: str, launch: Launch, found: Findings | None = None) -> bool:
    """Whoever has asked for `on`, and does not get it, is told why in `found`."""
    choice = getattr(launch, f"eagle3_{feature}")
    # Both change the decode loop, and have run only on a CPU.
    is_default = launch.device == "cpu" and launch.algorithm == "EAGLE3"
    if choice == "off" or choice == "auto" and not is_default or launch.algorithm == "NONE":
        return False
    obstacle = _obstacle(launch, is_governor=feature == "governor")
    if obstacle and choice == "on" and found is not None:
        message = f"--eagle3-{feature} stays off, since it cannot work with {obstacle}"
        found.warning("not-steered", message, remedy="drop one of the two")
    return not obstacle


def _obstacle(launch: Launch, is_governor: bool) -> str | None:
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
