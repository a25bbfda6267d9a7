"""Rules on the stored tensors: their number formats, and whether they are those of the Plan.

The draft takes the target's dtype, but not its quantization.
"""

from dataclasses import dataclass
from typing import Any

from sgl_eagle3.checkpoint import Plan, required_tensors
from sgl_eagle3.checkpoint.head import PACKED_SUFFIXES, HeadSpec, Kind
from sgl_eagle3.checkpoint.names import Shape
from sgl_eagle3.checkpoint.source import ADAPTER_CONFIG
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.checkpoint.tensors import PLAIN_FLOATS
from sgl_eagle3.errors import first_few, sanitized
from sgl_eagle3.findings import EXPORT_AGAIN, MEASURE, Findings
from sgl_eagle3.launch.settings import Launch

_QUANTIZE_LESS = "use the unquantized head, or quantize only the projections in its decoder layers"

_ALIASES = {"half": "float16", "float": "float32"}
_HALVES = ("float16", "bfloat16")
# These only load weights that were quantized beforehand; the others can quantize at load time.
_NEED_A_CHECKPOINT = ("awq", "gptq", "marlin", "compressed", "modelopt", "moe_wna16", "auto-round")

_MOST_LISTED = 8
_JUDGED_ELSEWHERE = ("d2t", "t2d", "embed_tokens.weight")
_RECOMPUTED_BUFFERS = ("rotary_emb.inv_freq", "_cached")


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
            remedy=_QUANTIZE_LESS,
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


def _for_plain_weights(head: HeadSpec, launch: Launch, found: Findings) -> str | None:
    asked = launch.speculative_draft_model_quantization
    if asked == "unquant":
        return None
    if asked and not any(name in asked for name in _NEED_A_CHECKPOINT):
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


def check_inventory(head: HeadSpec, plan: Plan, found: Findings) -> tuple[str, ...]:
    """The stored names of the tensors that have no place in `plan`."""
    required = required_tensors(plan)
    required.pop("d2t", None)
    packed = {name for name in required if plan.quantization and _is_packed(head, name)}
    missing = [name for name in required if name not in head.tensors and name not in packed]
    if missing:
        found.error(
            "tensor-missing",
            "the head lacks weights",
            *first_few(missing, _MOST_LISTED, "more"),
            remedy=EXPORT_AGAIN,
        )
    misshapen = [
        fault
        for name, shape in required.items()
        if name not in packed and (fault := _fault(head, name, shape))
    ]
    if misshapen:
        found.error(
            "tensor-shape",
            "the head's tensors do not fit together",
            *first_few(misshapen, _MOST_LISTED, "more"),
            remedy=EXPORT_AGAIN,
        )
    if unloadable := [fault for name in required if (fault := _wrong_format(head, name))]:
        found.error(
            "quantization",
            "the head has quantized tensors that SGLang loads only as plain floats",
            *first_few(unloadable, _MOST_LISTED, "more"),
            remedy=_QUANTIZE_LESS,
        )
    spare = {
        name: tensor.name
        for name, tensor in head.tensors.items()
        if name not in required and not _belongs(name, plan, required)
    }
    strays = [
        stored
        for name, stored in spare.items()
        if name not in _JUDGED_ELSEWHERE
        and not name.endswith(_RECOMPUTED_BUFFERS)
        and ".lora_" not in name
    ]
    if ADAPTER_CONFIG in head.source.files() or any(".lora_" in name for name in spare):
        found.warning(
            "tensor-unused",
            "skipping the LoRA adapter that is stored with this head",
            "a head that was trained with it drafts worse without it",
            remedy="merge it into the model that it adapts (ModelOpt's adapt the target), "
            "and take it out of this folder",
        )
    if strays := [sanitized(name) for name in sorted([*strays, *head.shadowed])]:
        found.warning(
            "tensor-unused",
            "skipping tensors that have no place in an EAGLE3 head",
            *first_few(strays, _MOST_LISTED, "more"),
            remedy=MEASURE,
        )
    return tuple(sorted([*spare.values(), *head.shadowed]))


def _is_packed(head: HeadSpec, name: str) -> bool:
    """Packed weights have shapes of their own, which only their kernels know."""
    module = name.removesuffix(".weight")
    if name in head.tensors:
        return module.endswith("_proj") and "F" not in head.tensors[name].dtype
    return any(module + suffix in head.tensors for suffix in PACKED_SUFFIXES)


def _fault(head: HeadSpec, name: str, shape: Shape) -> str | None:
    tensor = head.tensors.get(name)
    if tensor is None:
        return None
    if tensor.shape != shape:
        return (
            f"{sanitized(tensor.name)} is {list(tensor.shape)}; the others call for {list(shape)}"
        )
    return None


def _wrong_format(head: HeadSpec, name: str) -> str | None:
    """SGLang never quantizes the norms or the embedding, so it would drop their scales."""
    tensor = head.tensors.get(name)
    if tensor is None or name.endswith(("_proj.weight", "lm_head.weight")):
        return None
    return None if tensor.dtype in PLAIN_FLOATS else f"{sanitized(tensor.name)} is {tensor.dtype}"


def _belongs(name: str, plan: Plan, required: dict[str, Shape]) -> bool:
    """The token map in use, and the scales and packed forms of a quantized head."""
    if name == plan.token_map:
        return True
    module, _, part = name.rpartition(".")
    of_a_layer = f"{module}.weight" in required or part in ("k_scale", "v_scale")
    return plan.quantization_config is not None and of_a_layer
