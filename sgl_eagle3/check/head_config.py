"""Rules on the head's config: its dialect, its switches, its positions, and overrides of it."""

from dataclasses import dataclass
from typing import Any

from sgl_eagle3.checkpoint.config import ROPE_KEYS
from sgl_eagle3.checkpoint.export import PRODUCER
from sgl_eagle3.checkpoint.head import HeadSpec, Kind
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import MEASURE, Findings
from sgl_eagle3.launch.settings import Launch

_TENSOR_OF_SWITCH = {"norm_before_fc": "input_norm.weight", "fc_norm": "fc_norm.0.weight"}
_TENSOR_OF_BIAS = {
    "fc_bias": "fc.bias",
    "qkv_bias": "layers.0.self_attn.q_proj.bias",
    "o_bias": "layers.0.self_attn.o_proj.bias",
    "mlp_bias": "layers.0.mlp.gate_proj.bias",
}

# What a head was trained with or stored as, which no override of the target's changes.
_THE_HEADS_OWN = (
    *("architectures", "model_type", "text_config", "quantization_config", "tie_word_embeddings"),
    *("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim"),
    *("sliding_window", "use_sliding_window", "layer_types", "rope_theta", "partial_rotary_factor"),
)


def check_architecture(head: HeadSpec, found: Findings) -> None:
    claims = head.claims
    if claims.dialect == "speculators":
        found.repaired("dialect", "translating a speculators config, which SGLang cannot read")
    elif not claims.stock_builds_it:
        found.repaired(
            "dialect",
            f"the tensors are those of an EAGLE3 head; loading it as {claims.stock_architecture}",
            f"architectures names {sanitized(claims.architecture or 'nothing')}",
        )
    elif renamed := [
        sanitized(tensor.name)
        for name, tensor in head.tensors.items()
        if "hidden_norm" in name and "input_layernorm" in tensor.name
    ]:
        found.repaired(
            "dialect", f"loading {renamed[0]} as hidden_norm, where SGLang would drop it"
        )


def check_switches(head: HeadSpec, found: Findings) -> tuple[str, ...]:
    claims = head.claims
    on = {switch for switch, value in claims.switches.items() if value} - _TENSOR_OF_SWITCH.keys()
    for switch, tensor in _TENSOR_OF_SWITCH.items():
        stored = tensor in head.tensors and claims.uses_taps
        if stored:
            on.add(switch)
        if stored != claims.switches.get(switch, False):
            found.repaired(
                "switch",
                f"turning {switch} {'on' if stored else 'off'}, against the config",
                f"the head {'stores' if stored else 'has no use for, or lacks,'} {tensor}",
            )
    if "layers.0.self_attn.q_norm.weight" in head.tensors and head.kind is Kind.EAGLE3:
        on.add("qk_norm")
    if claims.dialect == "speculators" and "norm_before_residual" not in claims.switches:
        on.add("norm_before_residual")
        found.warning(
            "switch-guessed",
            "the config omits norm_before_residual; turning it on, as published heads have it",
            remedy=MEASURE,
        )
    if claims.stock_builds_it and claims.dialect != PRODUCER:
        for switch in sorted(on & {"norm_before_residual", "qk_norm"}):
            found.repaired(
                "switch", f"applying {switch}, which SGLang alone ignores", remedy="none needed"
            )
    return tuple(sorted(on))


def check_biases(head: HeadSpec, found: Findings) -> dict[str, Any]:
    """The Plan's bias fields."""
    biases = {field: tensor in head.tensors for field, tensor in _TENSOR_OF_BIAS.items()}
    stored = any(biases.values())
    if stored != head.claims.biases and head.claims.dialect != PRODUCER:
        found.repaired(
            "switch",
            f"turning biases {'on' if stored else 'off'}, against the config",
            f"the head stores {'some' if stored else 'none'}",
        )
    return biases


@dataclass(frozen=True)
class Positions:
    rope_theta: float
    rope_scaling: dict[str, Any] | None
    sliding_window: int | None
    recommended_window: int | None
    max_positions: int


def check_positions(
    head: HeadSpec, target: TargetSpec, launch: Launch, found: Findings
) -> Positions:
    rope = head.claims.rope
    if rope.overruled_theta:
        found.warning(
            "rope",
            f"the config gives two RoPE bases; using the nested {rope.theta:g}, as SGLang does",
            f"its top-level rope_theta is {rope.overruled_theta:g}",
            remedy=MEASURE,
        )
    is_mla = head.kind is Kind.EAGLE3_MLA
    if is_mla:
        _warn_of_no_window(head, launch, found)
    window = None if is_mla else _window(head, found)
    recommended = None if is_mla else head.claims.recommended_window
    served = launch.context_length or target.context_length
    if rope.context < served:
        windowed = window or recommended or launch.speculative_draft_window_size
        offer = (
            "if long prompts are slow, let `sgl-eagle3 probe` find a window, "
            f"or add --speculative-draft-window-size {rope.context}"
        )
        remedy = "none needed: the draft has a window" if windowed else offer
        found.repaired(
            "context",
            f"extending the head's positions from {rope.context} to the server's {served}",
            "the output stays the target's, but fewer drafts may be accepted past that length",
            remedy="none needed" if is_mla else remedy,
        )
    scaling = _scaling(head, target, found)
    return Positions(rope.theta, scaling, window, recommended, max(rope.positions, served))


def _scaling(head: HeadSpec, target: TargetSpec, found: Findings) -> dict[str, Any] | None:
    scaling = head.claims.rope.scaling
    if not scaling or "mrope_section" not in scaling or target.vision:
        return scaling
    found.repaired(
        "rope",
        "dropping the head's mrope_section, since this target gives no image positions",
        "on text, both kinds of rotation agree",
    )
    plain = {key: value for key, value in scaling.items() if not key.startswith("mrope")}
    return None if plain["rope_type"] == "default" else plain


def _warn_of_no_window(head: HeadSpec, launch: Launch, found: Findings) -> None:
    if window := launch.speculative_draft_window_size or head.claims.sliding_window:
        is_flag = launch.speculative_draft_window_size
        found.warning(
            "window",
            f"ignoring the window of {window}, as SGLang does: an MLA head sees the whole context",
            remedy="drop --speculative-draft-window-size" if is_flag else "none needed",
        )


def _window(head: HeadSpec, found: Findings) -> int | None:
    claims = head.claims
    if claims.ignored_window:
        found.warning(
            "window",
            f"ignoring sliding_window {claims.ignored_window}, as SGLang does",
            "the config does not switch it on for all the head's layers; it may be the target's",
            remedy="if the head was trained with it, set use_sliding_window and drop layer_types",
        )
    elif claims.sliding_window and claims.dialect != PRODUCER:
        found.repaired(
            "window",
            f"applying the head's window of {claims.sliding_window}, which SGLang alone ignores",
            remedy="none needed",
        )
    return claims.sliding_window


def overrides_for_the_head(overrides: dict[str, Any], found: Findings) -> dict[str, Any]:
    """SGLang gives --json-model-override-args to both models, but most of it is for the target.

    A longer context and its scaling do reach the head, as in SGLang.
    """
    kept = _without_its_own(overrides)
    withheld = overrides.keys() - kept.keys() - {"text_config"}  # a head's class reads none
    for key in ROPE_KEYS:
        if isinstance(section := kept.pop(key, None), dict):
            kept[key] = _without_its_own(section)
            withheld |= section.keys() - kept[key].keys()
    if withheld:
        found.repaired(
            "override",
            f"applying the override of {', '.join(sorted(withheld))} to the target alone",
            "SGLang would give it to the head too, which was trained with its own",
            remedy="none needed; to change the head's, edit its config.json",
        )
    return kept


def _without_its_own(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in _THE_HEADS_OWN}
