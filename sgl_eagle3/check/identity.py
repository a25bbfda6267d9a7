"""Hints that a head of the right widths was still trained for another target."""

import re

from sgl_eagle3.check.findings import MEASURE, Findings
from sgl_eagle3.check.taps import Taps
from sgl_eagle3.checkpoint.export import PRODUCER
from sgl_eagle3.checkpoint.head import HeadSpec
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.errors import sanitized


def check_identity(head: HeadSpec, target: TargetSpec, taps: Taps | None, found: Findings) -> None:
    hints = []
    named = head.claims.target_name
    if named and _letters(named.rstrip("/").rpartition("/")[2]) not in _letters(target.name):
        hints.append(f"its config names {sanitized(named)}; the target is {sanitized(target.name)}")
    depths = [head.claims.target_layers] if head.claims.target_layers else _depths_implied(taps)
    if depths and target.layers not in depths:
        depth = " or ".join(map(str, depths))
        hints.append(f"its taps suit a target of {depth} layers; this one has {target.layers}")
    if hints:
        found.warning("other-target", "this head may be for another target", *hints, remedy=MEASURE)
    is_foreign = head.claims.dialect != PRODUCER
    if target.family.tap_holds == "mlp" and head.claims.uses_taps and is_foreign:
        found.warning(
            "tap-content",
            "SGLang taps this target's MLP outputs, without the residual stream",
            "a head that was trained on transformers' hidden states has never seen such inputs",
            remedy="measure it with `sgl-eagle3 probe`; adapt it with `sgl-eagle3 train --from`",
        )
    if target.vision:
        found.warning(
            "vision-target",
            "the check covers only the text part of this target",
            "a head that was trained on text alone guesses badly after an image",
            remedy="compare accept lengths on requests with and without images",
        )


def _depths_implied(taps: Taps | None) -> list[int]:
    """Trainers tap layer 2, the middle, and two or three before the end."""
    if taps is None or len(taps.layers) != 3 or taps.layers[0] != 2:
        return []
    _, middle, late = taps.layers
    return [depth for depth in (late + 2, late + 3) if depth // 2 == middle]


def _letters(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
