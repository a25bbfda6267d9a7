"""The config of a head with multi-head latent attention (MLA), as SGLang reads it."""

from dataclasses import asdict
from typing import Any

from sgl_eagle3.checkpoint.plan import Plan

MLA_ARCHITECTURE = "Eagle3DeepseekV2ForCausalLM"


def mla_settings(plan: Plan) -> dict[str, Any]:
    """What turns the Llama config of `plan` into a DeepSeek one. Empty for a Llama head."""
    if plan.mla is None:
        return {}
    return asdict(plan.mla) | {
        "architectures": [MLA_ARCHITECTURE],
        "model_type": "deepseek_v3",
        # transformers counts the keys as they are once expanded, and only their rotated channels.
        "num_key_value_heads": plan.heads,
        "head_dim": plan.mla.qk_rope_head_dim,
    }
