"""Rules on which target layers feed the head, and on the width of `fc` that they imply."""

from dataclasses import dataclass
from typing import Literal

from sgl_eagle3.check.geometry import hidden_size
from sgl_eagle3.checkpoint.dialects import TapIds
from sgl_eagle3.checkpoint.export import IDS, PRODUCER
from sgl_eagle3.checkpoint.families import ids_for, taps_of
from sgl_eagle3.checkpoint.head import HeadSpec
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import MEASURE, USE_ANOTHER_HEAD, Findings

DEFAULT_COUNT = 3
# Their trainers record the layers, so a config without them has lost something.
_DIALECTS_THAT_LIST_IDS = ("modelopt", "deepspec")
_STATE_THE_IDS = (
    f"list the layers' outputs that it was trained on in eagle_config.{IDS}, "
    "or let `sgl-eagle3 probe` find them"
)


@dataclass(frozen=True)
class Taps:
    layers: tuple[int, ...]
    origin: Literal["config", "default"]


def tap_counts(head: HeadSpec) -> list[int]:
    """The numbers of taps that the config allows."""
    return [len(ids.ids) for ids in head.claims.tap_ids] or [DEFAULT_COUNT]


def check_taps(head: HeadSpec, target: TargetSpec, found: Findings) -> Taps | None:
    if not head.claims.uses_taps:
        return _without_taps(head, target, found)
    fc = head.matrix("fc")
    if fc is None:
        found.error(
            "tensor-missing",
            "the head has no fc.weight, as a matrix of floats, to merge the target's hidden states",
            remedy="export the head again with all its weights",
        )
        return None
    count = check_width(head, fc[1], target, found)
    if count is None:
        return None
    listed = next((ids for ids in head.claims.tap_ids if len(ids.ids) == count), None)
    if listed is None:
        return _defaults(head, target, found)
    if _stock_serves_it_with_defaults(head, count):
        return _keep_defaults(head, listed, target, found)
    return _listed(head, listed, target, found)


def _without_taps(head: HeadSpec, target: TargetSpec, found: Findings) -> Taps | None:
    width = hidden_size(head)
    if width in (None, target.hidden_size):
        return Taps((), "config")
    found.error(
        "fc-width",
        "this head was trained for another target",
        f"it has no fc, and takes a final state {width} wide",
        f"the target gives {target.hidden_size}",
        remedy=USE_ANOTHER_HEAD,
    )
    return None


def check_width(head: HeadSpec, fc_in: int, target: TargetSpec, found: Findings) -> int | None:
    """The number of taps."""
    claims, width = head.claims, target.hidden_size
    stated_count = claims.sizes.get("num_aux_hidden_states")
    counts = tap_counts(head)
    count = next((count for count in counts if count * width == fc_in), None)
    if count is None:
        _refuse_width(head, fc_in, counts[0], target, found)
        return None
    stated_width = claims.sizes.get("target_hidden_size") or hidden_size(head)
    nested = next((len(ids.ids) for ids in claims.tap_ids if ids.read_by_stock), DEFAULT_COUNT)
    implied_count = stated_count or (nested if claims.stock_builds_it else counts[0])
    if (implied_count, stated_width) != (count, width):
        found.repaired(
            "fc-width",
            "taking the width of the head's input from its weights",
            f"fc.weight takes {fc_in} inputs ({count} layers x {width}), which the target gives",
            f"the config implies {implied_count} layers x {stated_width}",
        )
    return count


def _refuse_width(
    head: HeadSpec, fc_in: int, count: int, target: TargetSpec, found: Findings
) -> None:
    width = target.hidden_size
    stated_width = head.claims.sizes.get("target_hidden_size") or hidden_size(head)
    if stated_width == width and fc_in % width == 0:
        listed = f"the config lists {count}" if head.claims.tap_ids else "the config lists none"
        found.error(
            "tap-count",
            "the layers that feed this head are not known",
            f"fc.weight takes {fc_in} inputs ({fc_in // width} layers x {width})",
            f"{listed}, so the target would give {count * width} ({count} layers x {width})",
            remedy=f"{_STATE_THE_IDS}; or, if it is for another target, use another head",
        )
        return
    parts = f" ({count} layers x {fc_in // count})" if fc_in % count == 0 else ""
    found.error(
        "fc-width",
        "this head was trained for another target",
        f"fc.weight takes {fc_in} inputs{parts}",
        f"the target gives {count * width} ({count} layers x {width})",
        remedy=USE_ANOTHER_HEAD,
    )


def _stock_serves_it_with_defaults(head: HeadSpec, count: int) -> bool:
    claims = head.claims
    stock_reads_ids = any(ids.read_by_stock for ids in claims.tap_ids)
    return claims.stock_builds_it and count == DEFAULT_COUNT and not stock_reads_ids


def _defaults(head: HeadSpec, target: TargetSpec, found: Findings) -> Taps | None:
    taps = target.default_taps
    if not _are_valid(taps, target):
        found.error(
            "tap-range",
            f"the default taps {list(taps)} do not suit a target of {target.layers} layers",
            remedy=_STATE_THE_IDS,
        )
        return None
    if head.claims.dialect in _DIALECTS_THAT_LIST_IDS and not head.claims.tap_ids:
        found.warning(
            "taps-guessed",
            f"the config lists no layers, so the default taps {list(taps)} are a guess",
            "with the wrong layers, almost no draft is accepted",
            remedy=MEASURE,
        )
    return Taps(taps, "default")


def _keep_defaults(
    head: HeadSpec, listed: TapIds, target: TargetSpec, found: Findings
) -> Taps | None:
    """A launch that works without us keeps its taps, even when the config hints at others."""
    defaults, meant = target.default_taps, _layer_inputs(listed, target)
    if meant == defaults or not _are_valid(defaults, target) or not _are_valid(meant, target):
        return _listed(head, listed, target, found)
    ids = ids_for(meant, target.family.ids)
    found.warning(
        "taps-guessed",
        f"keeping SGLang's default taps {list(defaults)}, though they may be a wrong guess",
        f"{listed.key} suggests {list(meant)}, but SGLang does not read that key",
        remedy=f"to use those, set eagle_config.{IDS} to {ids}; {MEASURE}",
    )
    return Taps(defaults, "default")


def _listed(head: HeadSpec, listed: TapIds, target: TargetSpec, found: Findings) -> Taps | None:
    taps, rule = _layer_inputs(listed, target), target.family.ids
    stated = f"{listed.key} is {sanitized(list(listed.ids))}"
    if not _are_valid(taps, target):
        repeats = len(set(taps)) < len(taps)
        found.error(
            "tap-range",
            "the head names a layer twice"
            if repeats
            else "the head taps a layer that is not there",
            stated,
            f"the target has {target.layers} layers",
            remedy=_STATE_THE_IDS if repeats else USE_ANOTHER_HEAD,
        )
        return None
    is_ours = head.claims.dialect == PRODUCER
    if list(listed.ids) != sorted(listed.ids) and list(listed.ids) != ids_for(taps, rule):
        found.warning(
            "tap-order", "feeding the taps in layer order, as trainers do", stated, remedy=MEASURE
        )
    for other in head.claims.tap_ids:
        if sorted(other.ids) != sorted(listed.ids) and _layer_inputs(other, target) != taps:
            found.warning(
                "taps-guessed",
                f"the config lists layers in two places, so the taps {list(taps)} are a guess",
                f"{stated}, and is used",
                f"{other.key} is {sanitized(list(other.ids))}",
                remedy=MEASURE,
            )
    if rule == "first-is-1" and listed.read_by_stock and listed.ids[0] > 2 and not is_ours:
        found.warning(
            "taps-guessed",
            f"reading the ids as layers' inputs, so the taps {list(taps)} are a guess",
            stated,
            "for this target, SGLang reads them as outputs only if the first is 1",
            remedy=MEASURE,
        )
    if taps[-1] == target.layers and not target.family.final_tap and not is_ours:
        found.repaired(
            "tap-final",
            "tapping the last layer's output, which SGLang alone cannot do for this target",
            stated,
            remedy="none needed",
        )
    return Taps(taps, "config")


def _layer_inputs(listed: TapIds, target: TargetSpec) -> tuple[int, ...]:
    if listed.name == "inputs":
        return tuple(sorted(listed.ids))
    if listed.read_by_stock and target.family.ids == "first-is-1":
        return taps_of(listed.ids, "first-is-1", target.layers)
    # No layer has the number `target.layers`, so a list that holds it cannot name outputs.
    return taps_of(listed.ids, "unless-last", target.layers)


def _are_valid(taps: tuple[int, ...], target: TargetSpec) -> bool:
    return len(set(taps)) == len(taps) and taps[0] >= 0 and taps[-1] <= target.layers
