"""Rules on the settings that change a head's results without any error."""

from typing import Any

from sgl_eagle3.check.findings import MEASURE, Findings
from sgl_eagle3.checkpoint.export import PRODUCER
from sgl_eagle3.checkpoint.head import HeadSpec, Kind
from sgl_eagle3.errors import sanitized

_TENSOR_OF_SWITCH = {"norm_before_fc": "input_norm.weight", "fc_norm": "fc_norm.0.weight"}
_TENSOR_OF_BIAS = {
    "fc_bias": "fc.bias",
    "qkv_bias": "layers.0.self_attn.q_proj.bias",
    "o_bias": "layers.0.self_attn.o_proj.bias",
    "mlp_bias": "layers.0.mlp.gate_proj.bias",
}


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
