"""Write a checked head anew, for SGLang or in the `speculators` format, which vLLM reads too."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from sgl_eagle3.checkpoint.export import IDS, layer_config, sglang_config, stock_gaps, write_folder
from sgl_eagle3.checkpoint.head import HeadSpec, map_tensors, planned_ids
from sgl_eagle3.checkpoint.plan import Plan
from sgl_eagle3.checkpoint.source import CONFIG
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.checkpoint.tensors import TensorBytes
from sgl_eagle3.checkpoint.weights import read_chunks
from sgl_eagle3.errors import UserError, sanitized

Engine = Literal["plugin", "sglang", "speculators"]

_DEFAULT_DEPTH = 3


def convert(plan: Plan, head: HeadSpec, target: TargetSpec, out: Path, to: Engine) -> None:
    """Weights are copied in pieces, bit for bit. Only names, config and token map change."""
    require_new(out, head.source.name, target.name)
    if plan.blank:  # its copy would pass for a trained head
        raise UserError("this head is blank", "convert one that `learn` has grown from it")
    if target.shares_float32:
        # The Plan has SGLang's choice, float16, to which other loaders would round the weights.
        plan = replace(plan, dtype="float32")
    tensors = {
        name: TensorBytes(tensor.dtype, tensor.shape, partial(read_chunks, head.source, tensor))
        for name, tensor in head.tensors.items()
        if tensor.name not in plan.unused_tensors and name not in ("d2t", "t2d")
    }
    if plan.embedding == "target":
        tensors.pop("embed_tokens.weight", None)
    if ids := planned_ids(plan, head):
        tensors |= map_tensors(ids, plan.vocab_size)
    elif plan.draft_vocab_size < plan.vocab_size:
        # Loaders other than SGLang's expect a map whenever the two sizes differ.
        tensors |= map_tensors(list(range(plan.draft_vocab_size)), plan.vocab_size)
    if to == "sglang":
        _require_stock_serves(plan, target)
    private = _is_private(Path(head.source.name))
    if to != "speculators":
        write_folder(sglang_config(plan), tensors, out, private)
    else:
        if gaps := _speculators_gaps(plan):
            raise _inexpressible("the speculators format", gaps, "serve the head with this plugin")
        renamed = {_speculators_name(name): tensor for name, tensor in tensors.items()}
        write_folder(_speculators_config(plan, target), renamed, out, private)


def _is_private(head: Path) -> bool:
    """As `train` and `learn` leave a head, which may hold traces of users' text."""
    config = head / CONFIG
    return config.is_file() and not config.stat().st_mode & 0o077


def with_target_embedding(plan: Plan, target: TargetSpec) -> Plan:
    """For a head whose stored embedding the user knows to be a copy of the target's."""
    if plan.hidden_size != target.hidden_size:
        raise UserError(
            f"the head is {plan.hidden_size} wide, and the target's embedding {target.hidden_size}",
            "drop --target-embedding",
        )
    return replace(plan, embedding="target", vocab_size=target.vocab_size)


def _require_stock_serves(plan: Plan, target: TargetSpec) -> None:
    def gaps(plan: Plan) -> list[str]:
        final = plan.target_layers in plan.taps and not target.family.final_tap
        return stock_gaps(plan) + (["a tap after the target's last layer"] if final else [])

    if gaps(plan):
        remedy = "serve the head with this plugin, or convert it with --to speculators"
        if not gaps(replace(plan, embedding="target")):
            remedy = f"if that is a copy of the target's, add --target-embedding; else {remedy}"
        raise _inexpressible("SGLang without this plugin", gaps(plan), remedy)


def _inexpressible(engine: str, gaps: list[str], remedy: str) -> UserError:
    return UserError(f"{engine} cannot express this head: it has {'; '.join(gaps)}", remedy)


def require_new(out: Path, *inputs: str) -> None:
    remedy = "give --out a new or empty folder, outside the head's and the target's"
    for folder in map(Path, inputs):
        if folder.is_dir() and out.resolve().is_relative_to(folder.resolve()):
            raise UserError(
                f"{sanitized(out)} lies in {sanitized(folder)}, which is an input", remedy
            )
    try:
        taken = out.exists() and (not out.is_dir() or any(out.iterdir()))
    except OSError as error:
        raise UserError(f"cannot look into {sanitized(out)}: {error.strerror}", remedy) from error
    if taken:
        raise UserError(f"{sanitized(out)} already holds something", remedy)


def _speculators_config(plan: Plan, target: TargetSpec) -> dict[str, Any]:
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
        IDS: list(plan.taps),
        **{
            switch: switch in plan.switches
            for switch in ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
        },
    }


def _speculators_name(canonical: str) -> str:
    return re.sub(r"^(layers\.[1-9]\d*)\.hidden_norm\.", r"\1.input_layernorm.", canonical)


def _speculators_gaps(plan: Plan) -> list[str]:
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
