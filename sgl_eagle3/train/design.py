"""The Plan of the head to train: one layer like the target's own, or the head it starts from."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sgl_eagle3.check import check
from sgl_eagle3.check.tree import CHAIN
from sgl_eagle3.checkpoint import Plan, Tree
from sgl_eagle3.checkpoint.config import Config, rope_for_a_head
from sgl_eagle3.checkpoint.faults import NotUnderstood
from sgl_eagle3.checkpoint.locate import open_source
from sgl_eagle3.checkpoint.source import CONFIG, read_json
from sgl_eagle3.checkpoint.target import TargetSpec, read_target, text_config
from sgl_eagle3.errors import UserError, sanitized

_SMALLEST_WINDOW = 512  # so that short prompts never meet it
_MIN_LAYERS = 7  # below this the default taps fall together
# The written head recommends a measured size. migration.py finds old checkpoints by this one.
_RECOMMENDED = Tree(steps=3, topk=4, draft_tokens=8)


def read_text_target(name: Path | str) -> tuple[TargetSpec, Config]:
    """Of a Hugging Face id, only the config is fetched."""
    try:
        source = open_source(str(name))
        target = read_target(source)
    except NotUnderstood as error:
        raise UserError(error.message, "train for a target that docs/reference.md lists") from error
    return target, text_config(read_json(source, CONFIG))


def plan_new_head(
    name: Path | str, draft_vocab_size: int | None, taps: Sequence[int] | None
) -> Plan:
    target, config = read_text_target(name)
    heads, kv_heads, head_dim = _attention(target, config)
    drafted = min(draft_vocab_size or _usual_vocabulary(target), target.vocab_size)
    return Plan(
        hidden_size=target.hidden_size,
        intermediate_size=config.count("intermediate_size") or 4 * target.hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab_size=target.vocab_size,
        draft_vocab_size=drafted,
        token_map="d2t" if drafted < target.vocab_size else "none",
        target_hidden_size=target.hidden_size,
        target_layers=target.layers,
        target_mla=target.mla,
        taps=_checked_taps(taps, target),
        id_rule=target.family.ids,
        rms_norm_eps=1e-5,
        rope_theta=rope_for_a_head(config).theta,
        max_positions=target.context_length,
        dtype=_stored_dtype(target),
        recommended=_RECOMMENDED if target.family.verifies_trees else CHAIN,
    )


def plan_fine_tuning(folder: Path, head: Path) -> Plan:
    target, _ = read_text_target(folder)
    report = check(str(folder), str(head))
    if report.plan is None:
        findings = "\n".join(finding.render() for finding in report.findings)
        raise UserError(
            f"{sanitized(head)} cannot be served on this target:\n{findings}",
            "give --from a head that passes `sgl-eagle3 check`",
        )
    if report.plan.mla:
        raise UserError(
            f"{sanitized(head)} has latent attention (MLA), which train cannot fit",
            "drop --from, to train a Llama head for this target",
        )
    if report.plan.quantization:
        raise UserError(f"{sanitized(head)} is quantized", "give --from the unquantized head")
    return replace(report.plan, dtype=_stored_dtype(target))


def usual_window(lengths: Sequence[int], share: float) -> int:
    """Holds that share of the texts whole. The longest few would teach a wider one too little."""
    length = sorted(lengths)[int(share * (len(lengths) - 1))]
    return max(_SMALLEST_WINDOW, 1 << (length - 1).bit_length())


def _attention(target: TargetSpec, config: Config) -> tuple[int, int, int]:
    """(heads, KV heads, head size)"""
    heads = config.count("num_attention_heads") or 1
    if target.mla:  # without the latent, a key for each head would dwarf the target's own cache
        return heads, math.gcd(heads, 8), config.count("v_head_dim") or 128
    kv_heads = config.count("num_key_value_heads") or heads
    return heads, kv_heads, target.head_dim or target.hidden_size // heads


def _usual_vocabulary(target: TargetSpec) -> int:
    """Beside a narrow layer, a large lm_head would be most of a draft step's cost."""
    return 8192 if target.hidden_size < 2048 else 32_000


def _stored_dtype(target: TargetSpec) -> str:
    if target.shares_float32:
        return "float32"
    return "float16" if target.dtype == "float16" else "bfloat16"


def _checked_taps(taps: Sequence[int] | None, target: TargetSpec) -> tuple[int, ...]:
    layers = target.layers
    if taps is None and layers >= _MIN_LAYERS:
        return target.default_taps
    if not taps or len(set(taps)) != len(taps) or len(taps) < 2 or max(taps) > layers:
        cause = f"--taps {sanitized(taps)} do not fit" if taps else "the default taps do not fit"
        raise UserError(
            f"{cause} a target of {layers} layers",
            f"give --taps two or more different layers from 1 to {layers}",
        )
    return tuple(sorted(taps))
