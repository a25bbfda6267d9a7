"""Hints that a head of the right widths was still trained for another target."""

import re

from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.taps import Taps
from sgl_eagle3.checkpoint.head import HeadSpec
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.errors import shown

_MEASURE = "`sgl-eagle3 probe` measures whether its drafts are accepted"


def check_identity(head: HeadSpec, target: TargetSpec, taps: Taps | None, found: Findings) -> None:
    hints = []
    named = head.claims.target_name
    if named and _letters(named.rstrip("/").rpartition("/")[2]) not in _letters(target.name):
        hints.append(f"its config names {shown(named)}; the target is {shown(target.name)}")
    depth = head.claims.target_layers or (taps and _depth_implied(taps, target))
    if depth and depth != target.layers:
        hints.append(f"its taps suit a target of {depth} layers; this one has {target.layers}")
    if hints:
        found.warning(
            "other-target", "this head may be for another target", *hints, remedy=_MEASURE
        )
    if target.vision:
        found.warning(
            "vision-target",
            "the check covers only the text part of this target",
            "a head that was trained on text alone guesses badly after an image",
            remedy="compare accept lengths on requests with and without images",
        )


def _depth_implied(taps: Taps, target: TargetSpec) -> int | None:
    """Trainers tap layer 2, the middle, and two or three before the end."""
    if len(taps.layers) != 3 or taps.layers[0] != 2:
        return None
    _, middle, late = taps.layers
    depths = [depth for depth in (late + 3, late + 2) if depth // 2 == middle]
    return None if target.layers in depths else next(iter(depths), None)


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
