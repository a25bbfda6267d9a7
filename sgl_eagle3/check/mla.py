"""Rules on heads with multi-head latent attention (MLA), which SGLang builds in one form only."""

from sgl_eagle3.check.findings import EXPORT_AGAIN, USE_ANOTHER_HEAD, Findings
from sgl_eagle3.checkpoint.head import HeadSpec
from sgl_eagle3.checkpoint.plan import Mla

_ATTENTION = "layers.0.self_attn"
_PROJECTIONS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")


def unmodelled_in_mla(head: HeadSpec) -> list[str]:
    """What a Plan can state for a Llama head, and not for this one."""
    fc, names = head.matrix("fc"), head.tensors
    features = {
        "quantized weights": head.quantized_tensor is not None,
        "norm_before_fc": "input_norm.weight" in names,
        "biases in its layer": any(n.startswith("layers.") and n.endswith(".bias") for n in names),
        "an fc that is as wide as its input": fc is not None and fc[0] == fc[1],
    }
    return [feature for feature, present in features.items() if present]


def check_mla(head: HeadSpec, layers: int, found: Findings) -> tuple[int, Mla] | None:
    """The number of attention heads, and the latent sizes. The five projections settle them all."""
    if limit := _beyond_sglang(head, layers):
        found.error(
            "head-kind", "SGLang cannot build this MLA head", limit, remedy=USE_ANOTHER_HEAD
        )
        return None
    shapes = {
        name: shape for name in _PROJECTIONS if (shape := head.matrix(f"{_ATTENTION}.{name}"))
    }
    if missing := [f"{_ATTENTION}.{name}.weight" for name in _PROJECTIONS if name not in shapes]:
        found.error("tensor-missing", "the head lacks weights", *missing, remedy=EXPORT_AGAIN)
        return None
    (q_rank, _), (queries, _), (cached, _), (expanded, kv_rank), (_, values) = shapes.values()
    # Of each head's query and key, `rope` channels are rotated and the rest are not.
    rope, unrotated = cached - kv_rank, expanded - values
    heads, rest = divmod(queries - unrotated, rope) if rope > 0 else (0, 0)
    if min(heads, unrotated) <= 0 or rest or rope % 2 or unrotated % heads or values % heads:
        found.error(
            "geometry",
            "the head's latent attention cannot be split into heads",
            *(f"{name} is {list(shape)}" for name, shape in shapes.items()),
            remedy=EXPORT_AGAIN,
        )
        return None
    interleaved = head.claims.rope_interleave
    return heads, Mla(q_rank, kv_rank, unrotated // heads, rope, values // heads, interleaved)


def _beyond_sglang(head: HeadSpec, layers: int) -> str | None:
    if layers > 1:
        return f"it has {layers} layers, and SGLang's has one"
    if head.matrix(f"{_ATTENTION}.q_proj") and not head.matrix(f"{_ATTENTION}.q_a_proj"):
        return "it has one q_proj, and SGLang's needs q_a_proj and q_b_proj (a q_lora_rank)"
    return None
