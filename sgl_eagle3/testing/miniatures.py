"""Shrinks a target and its head. Only their configs and tensor indexes are read."""

from dataclasses import replace
from pathlib import Path

import torch

from sgl_eagle3.check import Plan, check
from sgl_eagle3.checkpoint.config import without_sections
from sgl_eagle3.checkpoint.locate import open_source
from sgl_eagle3.checkpoint.source import CONFIG, read_json
from sgl_eagle3.checkpoint.target import read_target
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.testing.head import TinyHead
from sgl_eagle3.testing.small_config import WINDOW, small_config
from sgl_eagle3.testing.target import HIDDEN, VOCAB, TinyTarget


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
    source = open_source(str(target))
    config = small_config(read_json(source, CONFIG), read_target(source))
    folders = Path(out, "target"), Path(out, "head")
    if taken := [folder for folder in folders if folder.exists()]:
        raise UserError(f"{shown(taken[0])} exists already", "give a new or empty folder as `out`")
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
