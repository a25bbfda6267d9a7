"""The entry point that SGLang calls in each of its processes. It applies every tier that fits."""

import logging
import multiprocessing
from importlib.metadata import version

from sgl_eagle3.errors import sanitized
from sgl_eagle3.variables import is_off
from sgl_eagle3_srt import tiers
from sgl_eagle3_srt.base.seams import FLAGS
from sgl_eagle3_srt.compat import hooks, tier, versions
from sgl_eagle3_srt.cpu.activation import is_active
from sgl_eagle3_srt.speculative.seams import SPECULATIVE
from sgl_eagle3_srt.streams.seams import STREAMS
from sgl_eagle3_srt.workarounds.seams import WORKAROUNDS

logger = logging.getLogger("sgl_eagle3")

# One corrects a figure, and without the other a tree becomes a chain.
_DISPENSABLE = ("accept_rate", "tree_window")


def install() -> None:
    wanted = tiers.wanted(on_cpu=is_active(), is_enabled=not is_off("SGL_EAGLE3"))
    missing = {}
    for each in wanted:
        can_run = each in FLAGS if tier.IS_TOO_OLD else all(map(tier.is_live, each.needs))
        if can_run and (broken := hooks.first_broken(each.seams)):
            seam, error = broken
            missing[each.name] = f"{seam.target.rpartition('.')[2]}: {sanitized(error)}"
        tier.states[each.name] = can_run and each.name not in missing
    hooks.apply(seam for each in wanted if tier.is_live(each.name) for seam in each.seams)
    corrections = (each.name for each in (SPECULATIVE, *WORKAROUNDS, *STREAMS))
    tier.for_exact_replies[:] = [name for name in corrections if name not in _DISPENSABLE]
    if multiprocessing.parent_process() is not None:
        return
    if tier.IS_TOO_OLD:
        logger.error(
            "sgl-eagle3: SGLang %s is not supported, so the plugin stays out and EAGLE3 runs "
            "unchecked. Remedy: install SGLang %s",
            version("sglang"),
            " or ".join(versions.TESTED),
        )
    elif missing:
        _report(missing)


def _report(missing: dict[str, str]) -> None:
    off = [name for name, is_on in tier.states.items() if not is_on]
    causes = [f"{name} ({missing[name]})" if name in missing else name for name in off]
    is_unchecked = "launch" in off
    logger.log(
        logging.ERROR if is_unchecked else logging.WARNING,
        "sgl-eagle3: %sthese tiers do not fit SGLang %s, and are off: %s. "
        "Remedy: install SGLang %s, or a newer sgl-eagle3",
        "EAGLE3 runs unchecked; " if is_unchecked else "",
        version("sglang"),
        ", ".join(causes),
        " or ".join(versions.TESTED),
    )
