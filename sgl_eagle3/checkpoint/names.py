"""One set of tensor names for every dialect, and the tensors that a Plan calls for."""

import re
from collections.abc import Mapping
from typing import TypeVar

from sgl_eagle3.checkpoint.plan import Mla, Plan

Shape = tuple[int, ...]
T = TypeVar("T")

_WRAPPERS = re.compile(r"^(?:(?:model|module|_orig_mod|draft_model|eagle_module)\.)+")
_OLD_PREFIXES = {
    "midlayer": "layers.0",
    "aux_norm_low": "fc_norm.0",
    "aux_norm_mid": "fc_norm.1",
    "aux_norm_high": "fc_norm.2",
    "eagle_lm_head": "lm_head",
}
# Only layer 0 sees the embedding. A later layer has one norm before attention, under either name.
_LATER_INPUT_NORM = re.compile(r"^(layers\.[1-9]\d*)\.input_layernorm\.")


def canonical_name(stored_name: str) -> str:
    """`model.midlayer.mlp.up_proj.weight` becomes `layers.0.mlp.up_proj.weight`."""
    prefix, dot, rest = _WRAPPERS.sub("", stored_name).partition(".")
    name = _OLD_PREFIXES.get(prefix, prefix) + dot + rest
    return _LATER_INPUT_NORM.sub(r"\1.hidden_norm.", name)


def by_canonical_name(stored: Mapping[str, T]) -> dict[str, T]:
    """Of a later layer's two norms, `hidden_norm` wins."""
    ordered = sorted(stored, key=lambda name: ("input_layernorm" not in name, name))
    return {canonical_name(name): stored[name] for name in ordered}


def required_tensors(plan: Plan) -> dict[str, Shape]:
    """The weights of `plan`, unquantized, with `d2t` when the draft has a vocabulary of its own."""
    hidden = plan.hidden_size
    shapes: dict[str, Shape] = {}
    if plan.embedding == "head":
        shapes["embed_tokens.weight"] = (plan.vocab_size, hidden)
    if "norm_before_fc" in plan.switches:
        shapes["input_norm.weight"] = (plan.fc_in,)
    if "fc_norm" in plan.switches:
        shapes |= {f"fc_norm.{i}.weight": (plan.target_hidden_size,) for i in range(len(plan.taps))}
    if plan.taps:
        shapes |= _linear("fc", hidden, plan.fc_in, plan.fc_bias)
    for layer in range(plan.layers):
        shapes |= {f"layers.{layer}.{name}": s for name, s in _layer(plan, layer == 0).items()}
    shapes["norm.weight"] = (hidden,)
    if plan.lm_head == "head":
        shapes["lm_head.weight"] = (plan.draft_vocab_size, hidden)
    if plan.token_map != "none":
        shapes["d2t"] = (plan.draft_vocab_size,)
    return shapes


def _layer(plan: Plan, first: bool) -> dict[str, Shape]:
    hidden, mlp = plan.hidden_size, plan.intermediate_size
    inputs = 2 * hidden if first else hidden
    shapes: dict[str, Shape] = {}
    if first:
        shapes["input_layernorm.weight"] = (hidden,)
    if plan.taps or not first:
        shapes["hidden_norm.weight"] = (hidden,)
    attention = _latent_attention(plan, plan.mla, inputs) if plan.mla else _attention(plan, inputs)
    shapes |= {f"self_attn.{name}": shape for name, shape in attention.items()}
    shapes["post_attention_layernorm.weight"] = (hidden,)
    shapes |= _linear("mlp.gate_proj", mlp, hidden, plan.mlp_bias)
    shapes |= _linear("mlp.up_proj", mlp, hidden, plan.mlp_bias)
    shapes |= _linear("mlp.down_proj", hidden, mlp, plan.mlp_bias)
    return shapes


def _attention(plan: Plan, inputs: int) -> dict[str, Shape]:
    queries, keys = plan.heads * plan.head_dim, plan.kv_heads * plan.head_dim
    shapes = _linear("q_proj", queries, inputs, plan.qkv_bias)
    shapes |= _linear("k_proj", keys, inputs, plan.qkv_bias)
    shapes |= _linear("v_proj", keys, inputs, plan.qkv_bias)
    shapes |= _linear("o_proj", plan.hidden_size, queries, plan.o_bias)
    if "qk_norm" in plan.switches:
        shapes |= {f"{name}_norm.weight": (plan.head_dim,) for name in "qk"}
    return shapes


def _latent_attention(plan: Plan, mla: Mla, inputs: int) -> dict[str, Shape]:
    expanded = plan.heads * (mla.qk_nope_head_dim + mla.v_head_dim)
    return {
        "q_a_proj.weight": (mla.q_lora_rank, inputs),
        "q_a_layernorm.weight": (mla.q_lora_rank,),
        "q_b_proj.weight": (plan.heads * plan.head_dim, mla.q_lora_rank),
        "kv_a_proj_with_mqa.weight": (mla.cached_width, inputs),
        "kv_a_layernorm.weight": (mla.kv_lora_rank,),
        "kv_b_proj.weight": (expanded, mla.kv_lora_rank),
        "o_proj.weight": (plan.hidden_size, plan.heads * mla.v_head_dim),
    }


def _linear(name: str, outputs: int, inputs: int, bias: bool) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {f"{name}.weight": (outputs, inputs)}
    if bias:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes
