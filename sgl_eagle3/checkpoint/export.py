"""Write a head in the form that SGLang reads."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sgl_eagle3.checkpoint.families import ids_for
from sgl_eagle3.checkpoint.names import required_tensors
from sgl_eagle3.checkpoint.plan import Plan
from sgl_eagle3.checkpoint.tensors import TensorBytes, write_safetensors
from sgl_eagle3.errors import UserError, sanitized

STOCK_ARCHITECTURE = "LlamaForCausalLMEagle3"
MLA_ARCHITECTURE = "Eagle3DeepseekV2ForCausalLM"
PRODUCER = "sgl-eagle3"
HEAD_FILES = ("model.safetensors", "config.json")
IDS = "eagle_aux_hidden_state_layer_ids"
_SCRATCH = re.compile(r"\.partial-[0-9a-f]{8}")


def layer_config(plan: Plan) -> dict[str, Any]:
    """The head's layers as a transformers Llama config, for versions 4 and 5 alike."""
    config: dict[str, Any] = {
        "model_type": "llama",
        "hidden_size": plan.hidden_size,
        "intermediate_size": plan.intermediate_size,
        "num_hidden_layers": plan.layers,
        "num_attention_heads": plan.heads,
        "num_key_value_heads": plan.kv_heads,
        "head_dim": plan.head_dim,
        "hidden_act": "silu",
        "vocab_size": plan.vocab_size,
        "rms_norm_eps": plan.rms_norm_eps,
        "max_position_embeddings": plan.max_positions,
        "rope_theta": plan.rope_theta,
        "rope_scaling": dict(plan.rope_scaling) if plan.rope_scaling else None,
        "attention_bias": plan.o_bias,
        "mlp_bias": plan.mlp_bias,
        "tie_word_embeddings": False,
    }
    if plan.sliding_window:
        config["use_sliding_window"] = True
        config["sliding_window"] = plan.sliding_window
    return config


def sglang_config(plan: Plan) -> dict[str, Any]:
    """A config.json that leaves nothing to a default. `stock_gaps` lists what stock ignores."""
    eagle_config: dict[str, Any] = {
        "producer": PRODUCER,
        "use_aux_hidden_state": bool(plan.taps),
        "norm_before_fc": "norm_before_fc" in plan.switches,
        "embedding": plan.embedding,
        "target_layers": plan.target_layers,
    }
    if plan.taps and (ids := ids_for(plan.taps, plan.id_rule)):
        eagle_config[IDS] = ids
    if plan.recommended:
        eagle_config["recommended"] = asdict(plan.recommended)
    if plan.recommended_largest:
        eagle_config["recommended_largest"] = asdict(plan.recommended_largest)
    if plan.recommended_window:  # not as `sliding_window`, which binds every engine that reads it
        eagle_config["recommended_window"] = plan.recommended_window
    config = {
        "architectures": [STOCK_ARCHITECTURE],
        **layer_config(plan),
        "dtype": plan.dtype,
        "torch_dtype": plan.dtype,
        # Null is how SGLang is told to borrow the target's lm_head.
        "draft_vocab_size": plan.draft_vocab_size if plan.lm_head == "head" else None,
        "target_hidden_size": plan.target_hidden_size,
        "bias": plan.fc_bias,
        "fc_norm": "fc_norm" in plan.switches,
        "norm_output": "norm_output" in plan.switches,
        "norm_before_residual": "norm_before_residual" in plan.switches,
        "eagle_config": eagle_config,
    }
    if plan.taps:
        config["num_aux_hidden_states"] = len(plan.taps)
        if IDS not in eagle_config:
            config[IDS] = list(plan.taps)  # layers' inputs, for every reader but SGLang
    if plan.quantization_config:
        config["quantization_config"] = plan.quantization_config
    if plan.mla:  # a DeepSeek config
        config |= asdict(plan.mla) | {
            "architectures": [MLA_ARCHITECTURE],
            "model_type": "deepseek_v3",
            # transformers counts the keys once they are expanded, and only their rotated channels.
            "num_key_value_heads": plan.heads,
            "head_dim": plan.mla.qk_rope_head_dim,
        }
    return config


def stock_gaps(plan: Plan) -> list[str]:
    """The parts of `plan` that no config.json can make SGLang serve without this plugin."""
    gaps = {
        "norm_before_residual": "norm_before_residual" in plan.switches,
        "q_norm and k_norm": "qk_norm" in plan.switches,
        "biases on q_proj, k_proj and v_proj": plan.qkv_bias,
        "biases in the MLP": plan.mlp_bias,
        "a bias on fc without one on o_proj": plan.fc_bias and not plan.o_bias,
        "an embedding of its own, as wide as the target's": (
            plan.embedding == "head" and plan.hidden_size == plan.target_hidden_size
        ),
        "a tap that no layer id names on this target": (
            bool(plan.taps) and ids_for(plan.taps, plan.id_rule) is None
        ),
        "an fc that is as wide as its input": plan.fc_in == plan.hidden_size,
        # transformers refuses such a Llama config, even with head_dim stated.
        "a width that its number of heads does not divide": plan.hidden_size % plan.heads != 0,
    }
    return [gap for gap, present in gaps.items() if present]


def write_head(
    plan: Plan,
    tensors: Mapping[str, Any],
    out: Path,
    provenance: dict[str, Any] | None = None,
    private: bool = False,
) -> None:
    """Write `plan` and its torch tensors (or TensorBytes) under their canonical names.

    `tensors` must hold `required_tensors(plan)`, and may add `t2d`.
    """
    data = {
        name: tensor if isinstance(tensor, TensorBytes) else TensorBytes.from_torch(tensor)
        for name, tensor in tensors.items()
    }
    given = {name: tensor.shape for name, tensor in data.items() if name != "t2d"}
    required = required_tensors(plan)
    wrong = [
        f"{name} is {given.get(name, 'absent')}, should be {required.get(name, 'absent')}"
        for name in sorted(given.keys() | required.keys())
        if given.get(name) != required.get(name)
    ]
    if wrong:
        raise ValueError(f"the tensors do not fit the plan: {'; '.join(wrong)}")
    config = sglang_config(plan)
    if provenance:
        config["eagle_config"]["provenance"] = provenance
    write_folder(config, data, out, private)


def write_folder(
    config: dict[str, Any], tensors: Mapping[str, TensorBytes], out: Path, private: bool = False
) -> None:
    """A new `out` appears whole or not at all. In an old one, each file is replaced whole."""
    out = out.absolute()
    try:
        # Inside `out` when it exists: it may be a mount point, which a rename cannot cross.
        with scratch_folder(out if out.is_dir() else out.parent, private) as draft:
            for name in HEAD_FILES:
                (draft / name).touch(0o600 if private else 0o666)
            with open(draft / "model.safetensors", "wb") as weights:
                write_safetensors(weights, tensors)
                weights.flush()
                os.fsync(weights.fileno())
            text = json.dumps(config, indent=2) + "\n"
            (draft / "config.json").write_text(text, encoding="utf-8")
            if draft.parent == out:
                for name in HEAD_FILES:
                    os.replace(draft / name, out / name)
            else:
                draft.rename(out)
    except OSError as error:
        raise UserError(
            f"cannot write the head to {sanitized(out)}: {error.strerror or sanitized(error)}",
            "choose a folder that you may write to, on a disk with room for the head",
        ) from error


@contextlib.contextmanager
def scratch_folder(parent: Path, private: bool = True) -> Iterator[Path]:
    folder = parent / f".partial-{uuid.uuid4().hex[:8]}"
    folder.mkdir(0o700 if private else 0o777, parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def clear_scratch_folders(parent: Path) -> None:
    """Those of a process that was killed. The caller holds the lock on `parent`."""
    for folder in parent.iterdir():
        if _SCRATCH.fullmatch(folder.name):
            shutil.rmtree(folder, ignore_errors=True)
