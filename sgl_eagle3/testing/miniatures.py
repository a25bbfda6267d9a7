"""Shrinks a target and its head. Only their configs and tensor indexes are read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sgl_eagle3.check import Plan, check
from sgl_eagle3.checkpoint.config import Config, without_sections
from sgl_eagle3.checkpoint.locate import open_source
from sgl_eagle3.checkpoint.source import CONFIG, read_json
from sgl_eagle3.checkpoint.target import TargetSpec, read_target, text_config
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.testing.models import HIDDEN, SIZES, VOCAB, TinyHead, TinyTarget

WINDOW = 8
_WHERE_STATED = {
    **dict.fromkeys(("head_dim", "query_pre_attn_scalar"), 32),
    "sliding_window": WINDOW,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token", "top_k_experts"), 2),
    **dict.fromkeys(("n_group", "topk_group"), 1),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 32),
    **dict.fromkeys(("qk_nope_head_dim", "v_head_dim"), 16),
    "qk_rope_head_dim": 8,
}
_DROPPED = ("architectures", "auto_map", "dtype", "torch_dtype", "quantization_config")
# SGLang derives the sliding layers' sizes only from the config of a Gemma 4 that reads images.
GEMMA4 = {
    **dict.fromkeys(("global_head_dim", "v_head_dim", "swa_head_dim", "swa_v_head_dim"), 32),
    **dict.fromkeys(("num_global_key_value_heads", "swa_num_key_value_heads"), 2),
    "hidden_size_per_layer_input": 0,
}
_DERIVED_IN_MLA = ("head_dim", "qk_head_dim")
# A target that reads images shrinks to the text model that computes the same on text.
_TEXT_TYPES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_text",
    "kimi_k25": "deepseek_v3",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}


def write_miniatures(target: str | Path, head: str | Path, out: str | Path) -> tuple[Path, Path]:
    """Writes `out/target` and `out/head`, and returns those two folders."""
    report = check(str(target), str(head))
    if report.plan is None:
        findings = "\n".join(finding.render() for finding in report.findings)
        raise UserError(
            f"{sanitized(head)} has no Plan on this target:\n{findings}",
            "give a pair that passes `sgl-eagle3 check`",
        )
    if report.plan.mla:
        raise UserError(
            f"{sanitized(head)} has latent attention (MLA), which has no miniature",
            "give a head with a Llama layer, or launch the real pair",
        )
    source = open_source(str(target))
    config = small_config(read_json(source, CONFIG), read_target(source))
    folders = Path(out, "target"), Path(out, "head")
    if taken := [folder for folder in folders if folder.exists()]:
        raise UserError(
            f"{sanitized(taken[0])} exists already", "give a new or empty folder as `out`"
        )
    with torch.random.fork_rng(devices=[]):
        tiny = TinyTarget(folders[0], config)
        TinyHead(folders[1], tiny, _small_plan(report.plan))
    return folders


def _small_plan(plan: Plan) -> Plan:
    return replace(
        plan,
        rope_scaling=without_sections(plan.rope_scaling),
        hidden_size=HIDDEN if plan.hidden_size == plan.target_hidden_size else HIDDEN * 3 // 4,
        intermediate_size=96,
        heads=4,
        kv_heads=2,
        head_dim=32,
        vocab_size=VOCAB,
        draft_vocab_size=VOCAB if plan.token_map == "none" else VOCAB * 7 // 8,
        target_hidden_size=HIDDEN,
        sliding_window=plan.sliding_window and WINDOW,
        recommended_window=plan.recommended_window and WINDOW,
        draft_window=plan.draft_window and WINDOW,
        token_map="none" if plan.token_map == "none" else "d2t",
        unused_tensors=(),
        dtype="float32",
        quantization=None,
        quantization_config=None,
    )


def small_config(config: Config, target: TargetSpec) -> dict[str, Any]:
    values, model_type = text_config(config).values, config.text("model_type") or ""
    if part := _needs_a_gpu(values, model_type, target):
        raise UserError(
            f"SGLang runs this target's {part} only on a GPU, so a miniature could not be served",
            "rehearse the launch with `sgl-eagle3 check`, and measure the head with `probe`",
        )
    if "text_config" in config and model_type not in _TEXT_TYPES:
        raise UserError(
            "transformers has no text model that stands for this target", "give a text model"
        )
    small = {key: value for key, value in values.items() if key not in _DROPPED}
    small.pop("vision_config", None)
    for key in ("rope_scaling", "rope_parameters"):
        if rope := small.pop(key, None):
            small |= _small_rope(key, rope)
    small |= SIZES | {key: size for key, size in _WHERE_STATED.items() if values.get(key)}
    if target.mla:
        small = {key: value for key, value in small.items() if key not in _DERIVED_IN_MLA}
        small["num_key_value_heads"] = small["num_attention_heads"]
    if model_type.startswith("gemma4"):
        small.pop("per_layer_config", None)
        small |= GEMMA4
    # SGLang always takes Gemma's embedding for its lm_head.
    small["tie_word_embeddings"] = target.family.scaled_embedding
    return small | {"model_type": _TEXT_TYPES.get(model_type, model_type)}


def _needs_a_gpu(values: dict[str, Any], model_type: str, target: TargetSpec) -> str | None:
    parts = {
        "linear attention": target.family.attention == "linear" or target.family.has_kda,
        "sparse attention": "index_topk" in values or "Sparse" in (target.architecture or ""),
        "norm of queries and keys": model_type == "minimax_m2",
        "16-bit layers": model_type.startswith("llama4"),
    }
    return next((part for part, is_present in parts.items() if is_present), None)


def _small_rope(key: str, rope: dict[str, Any]) -> dict[str, Any]:
    """LongRoPE's factors and multimodal RoPE's sections belong to the real channels."""
    if "long_factor" in rope:
        return {}
    kept = {name: value for name, value in rope.items() if not name.startswith("mrope")}
    return {key: {name: "default" if value == "mrope" else value for name, value in kept.items()}}
