"""Hold the stored tensors against those that the Plan calls for."""

from sgl_eagle3.check.findings import EXPORT_AGAIN, MEASURE, Findings
from sgl_eagle3.check.precision import QUANTIZE_LESS
from sgl_eagle3.checkpoint import Plan, required_tensors
from sgl_eagle3.checkpoint.head import PACKED_SUFFIXES, HeadSpec
from sgl_eagle3.checkpoint.names import Shape
from sgl_eagle3.checkpoint.source import ADAPTER_CONFIG
from sgl_eagle3.checkpoint.tensors import PLAIN_FLOATS
from sgl_eagle3.errors import sanitized

MAX_LISTED = 8
_JUDGED_ELSEWHERE = ("d2t", "t2d", "embed_tokens.weight")
_RECOMPUTED_BUFFERS = ("rotary_emb.inv_freq", "_cached")


def check_inventory(head: HeadSpec, plan: Plan, found: Findings) -> tuple[str, ...]:
    """The stored names of the tensors that have no place in `plan`."""
    required = required_tensors(plan)
    required.pop("d2t", None)
    packed = {name for name in required if plan.quantization and _is_packed(head, name)}
    missing = [name for name in required if name not in head.tensors and name not in packed]
    if missing:
        found.error("tensor-missing", "the head lacks weights", *_few(missing), remedy=EXPORT_AGAIN)
    misshapen = [
        fault
        for name, shape in required.items()
        if name not in packed and (fault := _fault(head, name, shape))
    ]
    if misshapen:
        found.error(
            "tensor-shape",
            "the head's tensors do not fit together",
            *_few(misshapen),
            remedy=EXPORT_AGAIN,
        )
    if unloadable := [fault for name in required if (fault := _wrong_format(head, name))]:
        found.error(
            "quantization",
            "the head has quantized tensors that SGLang loads only as plain floats",
            *_few(unloadable),
            remedy=QUANTIZE_LESS,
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
    if strays := sorted([*strays, *head.shadowed]):
        found.warning(
            "tensor-unused",
            "skipping tensors that have no place in an EAGLE3 head",
            *_few([sanitized(name) for name in strays]),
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


def _few(lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - MAX_LISTED} more"] if len(lines) > MAX_LISTED else []
    return lines[:MAX_LISTED] + more
