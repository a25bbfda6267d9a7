"""Rules on number formats: the draft takes the target's dtype, but not its quantization."""

from dataclasses import dataclass
from typing import Any

from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.checkpoint.head import HeadSpec, Kind
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.errors import sanitized

QUANTIZE_LESS = "use the unquantized head, or quantize only the projections in its decoder layers"

_ALIASES = {"half": "float16", "float": "float32"}
_HALVES = ("float16", "bfloat16")
# These only load weights that were quantized beforehand; the others can quantize at load time.
_NEED_A_CHECKPOINT = ("awq", "gptq", "marlin", "compressed", "modelopt", "moe_wna16", "auto-round")


@dataclass(frozen=True)
class Precision:
    dtype: str
    quantization: str | None
    quantization_config: dict[str, Any] | None


def check_precision(
    head: HeadSpec, target: TargetSpec, launch: Launch, found: Findings
) -> Precision:
    dtype = _dtype(head, target, launch, found)
    quantized = head.quantized_tensor
    if quantized is None:
        return Precision(dtype, _for_plain_weights(head, launch, found), None)
    config = head.quantization_config
    if config is None:
        found.error(
            "quantization",
            "the head is quantized, but does not say how",
            f"{sanitized(quantized.name)} is {quantized.dtype}, and no config names an algorithm",
            remedy="restore the quantization_config in its config.json, or use the original head",
        )
        return Precision(dtype, "unknown", None)
    method = config["quant_method"]
    asked = launch.speculative_draft_model_quantization or launch.quantization
    # awq_marlin serves awq, modelopt serves modelopt_fp8, and so on.
    if asked and method not in asked and asked not in method:
        found.repaired(
            "quantization",
            f"loading the head as {sanitized(method)}, as it is stored, "
            f"and not as {sanitized(asked)}",
            remedy="none needed",
        )
    return Precision(dtype, method, config)


def check_fc_format(head: HeadSpec, found: Findings) -> bool:
    """Whether fc, if there is one, holds plain floats. A packed one does not show its width."""
    fc = head.quantized_fc
    if fc:
        found.error(
            "quantization",
            "the head's fc is quantized, and SGLang loads it only as plain floats",
            f"{sanitized(fc.name)} is {fc.dtype}",
            remedy=QUANTIZE_LESS,
        )
    return fc is None


def _dtype(head: HeadSpec, target: TargetSpec, launch: Launch, found: Findings) -> str:
    if target.has_sinks and target.quantization == "mxfp4":
        return "bfloat16"  # SGLang forces it on both models
    if launch.dtype != "auto":
        return _ALIASES.get(launch.dtype, launch.dtype)
    dtype, own = _automatic(target.dtype, target.family.float32_as), _automatic(head.claims.dtype)
    if own != dtype:
        found.repaired(
            "dtype",
            f"casting the head to {dtype}, the target's dtype",
            f"SGLang alone would run it in {own}, and fail at its first forward pass",
            remedy=f"none needed; --dtype {dtype} does the same",
        )
    return dtype


def _automatic(declared: str | None, fallback: str = "float16") -> str:
    """What `--dtype auto` makes of a config's dtype: it never picks float32."""
    return declared if declared is not None and declared in _HALVES else fallback


def needs_a_checkpoint(method: str) -> bool:
    return any(name in method for name in _NEED_A_CHECKPOINT)


def _for_plain_weights(head: HeadSpec, launch: Launch, found: Findings) -> str | None:
    asked = launch.speculative_draft_model_quantization
    if asked == "unquant":
        return None
    if asked and not needs_a_checkpoint(asked):
        return asked
    stated = head.quantization_config["quant_method"] if head.quantization_config else None
    method = asked or stated or launch.quantization
    # SGLang's MLA head sets that one aside by itself.
    if method and (head.kind, method) != (Kind.EAGLE3_MLA, "modelopt_fp4"):
        origin = "its config" if method == stated else "the launch flags"
        found.repaired(
            "quantization",
            "loading the head unquantized, as it is stored",
            f"SGLang would take {sanitized(method)} from {origin}",
            remedy="none needed",
        )
    return None
