"""A head in the format of the `speculators` package, which vLLM reads too."""

import re
from typing import Any

from sgl_eagle3.checkpoint.export import layer_config
from sgl_eagle3.checkpoint.plan import Plan
from sgl_eagle3.checkpoint.target import TargetSpec

_DEFAULT_DEPTH = 3


def speculators_config(plan: Plan, target: TargetSpec) -> dict[str, Any]:
    layer = layer_config(plan)
    if "qk_norm" in plan.switches:
        layer["model_type"] = "qwen3"
    if plan.sliding_window:
        layer["layer_types"] = ["sliding_attention"] * plan.layers
    depth = plan.recommended.steps if plan.recommended else _DEFAULT_DEPTH
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": depth}],
            "verifier": {
                "name_or_path": target.name,
                "architectures": [target.architecture] if target.architecture else [],
            },
        },
        "transformer_layer_config": layer,
        "dtype": plan.dtype,
        "draft_vocab_size": plan.draft_vocab_size,
        "target_hidden_size": plan.target_hidden_size,
        "eagle_aux_hidden_state_layer_ids": list(plan.taps),
        **{
            switch: switch in plan.switches
            for switch in ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
        },
    }


def speculators_name(canonical: str) -> str:
    return re.sub(r"^(layers\.[1-9]\d*)\.hidden_norm\.", r"\1.input_layernorm.", canonical)


def speculators_gaps(plan: Plan) -> list[str]:
    """The parts of `plan` that this format cannot state."""
    gaps = {
        "latent attention (MLA)": plan.mla is not None,
        "no taps": not plan.taps,
        "a bias on fc": plan.fc_bias,
        "biases on only some attention projections": plan.qkv_bias != plan.o_bias,
        "both fc_norm and norm_before_fc": {"fc_norm", "norm_before_fc"} <= set(plan.switches),
        "q_norm with biases in the MLP": "qk_norm" in plan.switches and plan.mlp_bias,
        # transformers refuses such a Llama config, but not such a Qwen3 one.
        "a width that its number of heads does not divide": (
            plan.hidden_size % plan.heads != 0 and "qk_norm" not in plan.switches
        ),
        "quantized weights": plan.quantization is not None,
    }
    return [gap for gap, present in gaps.items() if present]
