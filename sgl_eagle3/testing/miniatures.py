"""Shrinks a target and its head. Only their configs and tensor indexes are read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sgl_eagle3.check import Plan, check
from sgl_eagle3.checkpoint.locate import open_source
from sgl_eagle3.checkpoint.source import CONFIG, read_json
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.testing.head import TinyHead
from sgl_eagle3.testing.target import HIDDEN, SIZES, VOCAB, TinyTarget

_WINDOW = 8
_WHERE_STATED = {
    "head_dim": 32,
    "sliding_window": _WINDOW,
    **dict.fromkeys(("num_experts", "num_local_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "experts_per_token"), 2),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 32),
}
_DROPPED = ("auto_map", "dtype", "torch_dtype", "quantization_config")


def write_miniatures(target: str | Path, head: str | Path, out: str | Path) -> tuple[Path, Path]:
    """Writes `out/target` and `out/head`, and returns those two folders."""
    report = check(str(target), str(head))
    if report.plan is None:
        findings = "\n".join(finding.render() for finding in report.findings)
        raise UserError(
            f"{shown(head)} has no Plan on this target:\n{findings}",
            "give a pair that passes `sgl-eagle3 check`",
        )
    if report.plan.mla:
        raise UserError(
            f"{shown(head)} has latent attention (MLA), which has no miniature",
            "give a head with a Llama layer, or launch the real pair",
        )
    config = read_json(open_source(str(target)), CONFIG)
    if "text_config" in config:
        raise UserError("the target reads images", "give a text model")
    folders = Path(out, "target"), Path(out, "head")
    if taken := [folder for folder in folders if folder.exists()]:
        raise UserError(f"{shown(taken[0])} exists already", "give a new or empty folder as `out`")
    with torch.random.fork_rng(devices=[]):
        tiny = TinyTarget(folders[0], _small_config(config.values))
        TinyHead(folders[1], tiny, _small_plan(report.plan))
    return folders


def _small_config(values: dict[str, Any]) -> dict[str, Any]:
    stated = {key: small for key, small in _WHERE_STATED.items() if values.get(key)}
    small = {key: value for key, value in values.items() if key not in _DROPPED}
    for key in ("rope_scaling", "rope_parameters"):
        if "long_factor" in (small.get(key) or {}):  # it has an entry for each of the real channels
            del small[key]
    return small | SIZES | stated


def _small_plan(plan: Plan) -> Plan:
    return replace(
        plan,
        hidden_size=HIDDEN if plan.hidden_size == plan.target_hidden_size else HIDDEN * 3 // 4,
        intermediate_size=96,
        heads=4,
        kv_heads=2,
        head_dim=32,
        vocab_size=VOCAB,
        draft_vocab_size=VOCAB if plan.token_map == "none" else VOCAB * 7 // 8,
        target_hidden_size=HIDDEN,
        sliding_window=plan.sliding_window and _WINDOW,
        token_map="none" if plan.token_map == "none" else "d2t",
        unused_tensors=(),
        dtype="float32",
        quantization=None,
        quantization_config=None,
    )
