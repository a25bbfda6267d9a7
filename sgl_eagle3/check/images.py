"""In prefill, SGLang hands the head a vision target's own embeddings of a prompt with an image."""

from sgl_eagle3.check.findings import Findings
from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.target import TargetSpec


def check_images(plan: Plan, target: TargetSpec, found: Findings) -> None:
    if target.vision and plan.hidden_size != target.hidden_size:
        found.repaired(
            "image-embeddings",
            "giving the head its own embeddings of a prompt, with a placeholder for each image",
            f"its own are {plan.hidden_size} wide, and the target's {target.hidden_size}",
            "SGLang alone serves text with this head, and stops at the first image",
            remedy="none needed; the head still sees the image in the target's hidden states",
        )
