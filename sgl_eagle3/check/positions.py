"""Rules on positions: the head's rotary settings, its window, and the context to cover."""

from dataclasses import dataclass
from typing import Any

from sgl_eagle3.check.findings import MEASURE, Findings
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.checkpoint.export import PRODUCER
from sgl_eagle3.checkpoint.head import HeadSpec, Kind
from sgl_eagle3.checkpoint.target import TargetSpec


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
