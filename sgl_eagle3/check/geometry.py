"""Rules on the head's own sizes, which its tensors settle whatever the config says."""

import re
from dataclasses import asdict, dataclass

from sgl_eagle3.checkpoint.head import HeadSpec, Kind
from sgl_eagle3.checkpoint.plan import Mla
from sgl_eagle3.findings import EXPORT_AGAIN, USE_ANOTHER_HEAD, Findings
from sgl_eagle3.launch.settings import Launch

# Only a projection makes a layer: a buffer left over from a deeper model does not.
_LAYER = re.compile(r"layers\.(\d{1,4})\.\w+\.\w+_proj\.")

_ATTENTION = "layers.0.self_attn"
_PROJECTIONS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")


@dataclass(frozen=True)
class Geometry:
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mla: Mla | None = None


def check_geometry(head: HeadSpec, found: Findings) -> Geometry | None:
    claimed = head.claims.sizes
    hidden = hidden_size(head)
    mlp = _rows(head, "mlp.gate_proj") or _rows(head, "mlp.up_proj")
    mlp = mlp or claimed.get("intermediate_size")
    if not hidden or not mlp:
        found.error(
            "geometry",
            "neither the head's tensors nor its config give its widths",
            remedy="state hidden_size and intermediate_size in its config.json",
        )
        return None
    numbers = {int(match[1]) for name in head.tensors if (match := _LAYER.match(name))}
    # Not the highest number: a gap then shows as missing tensors, and a stray as an unused one.
    layers = max(len(numbers), 1)
    if head.kind is Kind.EAGLE3_MLA:
        geometry = _with_mla(head, hidden, mlp, layers, found)
    else:
        attention = _attention(head, hidden, found)
        geometry = attention and Geometry(hidden, mlp, layers, *attention)
    if geometry:
        _report_wrong_claims(claimed, geometry, found)
    return geometry


def hidden_size(head: HeadSpec) -> int | None:
    return (
        _rows(head, "self_attn.o_proj")
        or head.length("norm.weight")
        or head.claims.sizes.get("hidden_size")
    )


def check_sharding(geometry: Geometry, launch: Launch, found: Findings) -> None:
    ranks = launch.draft_tp_size
    if obstacles := _obstacles_to_sharding(geometry, ranks):
        fitting = [str(size) for size in range(1, 65) if not _obstacles_to_sharding(geometry, size)]
        found.error(
            "tp-size",
            f"the head cannot be split over {ranks} ranks",
            *obstacles,
            remedy=f"use a --tp-size among {', '.join(fitting)}, or another head",
        )


def _obstacles_to_sharding(geometry: Geometry, ranks: int) -> list[str]:
    obstacles = []
    if geometry.heads % ranks:
        obstacles.append(f"{ranks} does not divide its {geometry.heads} attention heads")
    if geometry.kv_heads % ranks and ranks % geometry.kv_heads:
        obstacles.append(f"its {geometry.kv_heads} KV heads can be neither shared out nor copied")
    if geometry.intermediate_size % ranks:
        obstacles.append(f"{ranks} does not divide its MLP width, {geometry.intermediate_size}")
    if geometry.mla and geometry.hidden_size % ranks:  # that class shards its fc
        obstacles.append(f"{ranks} does not divide its width, {geometry.hidden_size}")
    return obstacles


def _with_mla(
    head: HeadSpec, hidden: int, mlp: int, layers: int, found: Findings
) -> Geometry | None:
    if head.claims.sizes.get("num_hidden_layers") == 1:
        layers = 1  # SGLang serves such a head, and skips any others
    attention = _latent_attention(head, layers, found)
    if attention is None:
        return None
    heads, mla = attention
    return Geometry(hidden, mlp, layers, heads, 1, mla.qk_nope_head_dim + mla.qk_rope_head_dim, mla)


def _attention(head: HeadSpec, hidden: int, found: Findings) -> tuple[int, int, int] | None:
    """(heads, KV heads, head size). The rows give their products; one factor must be stated."""
    claimed = head.claims.sizes
    heads, size = claimed.get("num_attention_heads"), claimed.get("head_dim")
    kv_heads = claimed.get("num_key_value_heads")
    stated_size = size or (hidden // heads if heads else 0)
    queries = _rows(head, "self_attn.q_proj") or (heads or 0) * stated_size
    keys = _rows(head, "self_attn.k_proj") or (kv_heads or heads or 0) * stated_size
    sizes = [_quotient(queries, heads), size, _quotient(keys, kv_heads)]
    norm = head.length("layers.0.self_attn.q_norm.weight")
    fitting = [
        candidate
        for candidate in ([norm] if norm and norm < queries else sizes)
        if candidate and candidate % 2 == 0 and _quotient(keys, candidate)
        if _quotient(queries, keys)
    ]
    if fitting:
        size = max(fitting, key=fitting.count)  # the first of those that most keys agree on
        return queries // size, keys // size, size
    found.error(
        "geometry",
        "the head's attention cannot be split into heads",
        f"q_proj has {queries} rows and k_proj has {keys}",
        f"the config gives {heads or 'no'} heads, {kv_heads or 'no'} KV heads, head_dim {size}",
        remedy="set num_attention_heads in its config.json to the number that it was trained with",
    )
    return None


def _report_wrong_claims(claimed: dict[str, int], geometry: Geometry, found: Findings) -> None:
    # (the real value, what a loader takes when the key is absent)
    sizes: dict[str, tuple[int, int | None]] = {
        "hidden_size": (geometry.hidden_size, None),
        "intermediate_size": (geometry.intermediate_size, None),
        "num_hidden_layers": (geometry.layers, None),
        "num_attention_heads": (geometry.heads, None),
    }
    if geometry.mla:
        # A loader's defaults are DeepSeek-V3's, which most heads have; so silence is no fault.
        sizes |= {key: (size, size) for key, size in asdict(geometry.mla).items()}
    else:
        sizes["num_key_value_heads"] = (geometry.kv_heads, geometry.heads)
        sizes["head_dim"] = (geometry.head_dim, geometry.hidden_size // geometry.heads)
    wrong = [
        f"{key} is {real}; the config says {claimed.get(key, 'nothing')}"
        for key, (real, default) in sizes.items()
        if claimed.get(key, default) != real
    ]
    if wrong:
        found.repaired("geometry", "taking the head's sizes from its tensors", *wrong)


def _rows(head: HeadSpec, module: str) -> int | None:
    shape = head.matrix(f"layers.0.{module}")
    return shape[0] if shape else None


def _quotient(whole: int, parts: int | None) -> int | None:
    return whole // parts if whole and parts and whole % parts == 0 else None


def _latent_attention(head: HeadSpec, layers: int, found: Findings) -> tuple[int, Mla] | None:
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
