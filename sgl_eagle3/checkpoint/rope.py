"""Rotary settings and context length, in the spellings of transformers 4 and 5."""

from dataclasses import dataclass, replace
from typing import Any

from sgl_eagle3.checkpoint.config import Config

DEFAULT_THETA = 10000.0
DEFAULT_POSITIONS = 2048
_SECTIONS = ("mrope", "partial_rotary_factor")


@dataclass(frozen=True)
class Rope:
    theta: float
    overruled_theta: float | None  # a top-level value that the nested one hides
    scaling: dict[str, Any] | None
    positions: int  # max_position_embeddings
    context: int  # the length that SGLang derives from it


def read_rope(config: Config) -> Rope:
    nested = config.section(
        "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    )
    outer_theta = config.number("rope_theta")
    theta = (
        nested.number("rope_theta")
        or config.section("rope_parameters").number("rope_theta")
        or outer_theta
        or DEFAULT_THETA
    )
    positions = config.count("max_position_embeddings") or DEFAULT_POSITIONS
    kind = nested.text("rope_type") or nested.text("type") or "default"
    scaling = {key: value for key, value in nested.values.items() if value is not None}
    for key in ("rope_theta", "rope_type", "type"):
        scaling.pop(key, None)
    original = "original_max_position_embeddings"
    stretched = original not in scaling and kind != "llama3"
    context = int(positions * (nested.number("factor") or 1)) if stretched else positions
    if kind == "yarn":
        # Otherwise it defaults to max_position_embeddings, which a Plan may raise.
        scaling.setdefault(original, config.count(original) or positions)
    if kind == "mrope":
        kind = "default"
    plain = kind == "default" and "mrope_section" not in scaling
    return Rope(
        theta=theta,
        overruled_theta=outer_theta if outer_theta != theta else None,
        scaling=None if plain else {"rope_type": kind} | scaling,
        positions=positions,
        context=context,
    )


def rope_for_a_head(text: Config) -> Rope:
    """A target's settings, as far as a head's plain rotation over whole heads can share them."""
    by_kind = text.section("rope_parameters").values.get("full_attention")
    rope = read_rope(text.updated({"rope_parameters": by_kind}) if by_kind else text)
    return replace(rope, scaling=without_sections(rope.scaling))


def without_sections(scaling: dict[str, Any] | None) -> dict[str, Any] | None:
    """What is left once every channel turns, and by the position in the text alone."""
    kept = {key: value for key, value in (scaling or {}).items() if not key.startswith(_SECTIONS)}
    return None if kept.get("rope_type") in (None, "default", "proportional") else kept
