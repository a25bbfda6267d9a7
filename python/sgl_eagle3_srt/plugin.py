"""The entry point that SGLang calls in each of its processes. It applies every tier that fits."""

import logging
import multiprocessing
from importlib.metadata import version

from sgl_eagle3.variables import is_off
from sgl_eagle3_srt import seams
from sgl_eagle3_srt.compat import hooks, tier, versions
from sgl_eagle3_srt.compat.tier import Tier
from sgl_eagle3_srt.cpu.activation import is_active

logger = logging.getLogger("sgl_eagle3")

# In the order in which they are applied. Each comment says what happens without that tier.
TIERS = [
    # Only their variables work.
    Tier("flags", "base.flags"),
    # SGLang 0.5.23 shows its keys, and ignores SGLANG_ADMIN_API_KEY.
    Tier("keys", "live.keys"),
    # A launch on the CPU stops.
    Tier(
        "cpu",
        "cpu.defaults cpu.graph_backend cpu.attention cpu.layers cpu.weights cpu.cache_ops "
        "cpu.tree_ops cpu.sampling_ops cpu.distributed",
        seams.CPU,
    ),
    # Stock EAGLE3 runs unchecked, or stops under --eagle3-on-fault error.
    Tier(
        "launch", "launch.check launch.resolved launch.plugin_loading launch.fallback", seams.LAUNCH
    ),
    # /server_info has no `eagle3`, and the accept rate is wrong where the draft's size varies.
    Tier("reports", "workarounds.reports", seams.REPORTS, ("launch",)),
    # A tree in a sliding window becomes a chain, and plain decoding there is SGLang's own.
    Tier("triton_window", "workarounds.triton_window", seams.TRITON_WINDOW, ("launch",)),
    # The server is plain, since drafts could change a reply.
    Tier(
        "corrections",
        "workarounds.sampler workarounds.context_limit workarounds.stops "
        "workarounds.token_by_token",
        seams.CORRECTIONS,
        ("launch",),
    ),
    # The server is plain.
    Tier(
        "speculative",
        "base.draft_trace models.planned models.head models.aux_hidden_states speculative.worker "
        "speculative.startup",
        seams.SPECULATIVE,
        ("launch",),
    ),
    # Drafts have a fixed size, and no lookup.
    Tier(
        "adaptive",
        "adaptive.worker adaptive.memory",
        seams.ADAPTIVE,
        ("corrections", "speculative"),
    ),
    # Weight updates behave as in stock SGLang, and swaps are refused.
    Tier(
        "weight_sync",
        "weight_sync.head_updater weight_sync.routing weight_sync.prefix_cache",
        seams.WEIGHT_SYNC,
        ("speculative",),
    ),
    # There are no counters, no /eagle3 routes and no recording of traffic.
    Tier(
        "live",
        "base.draft_trace live.ranks live.traffic live.monitor live.install",
        seams.LIVE,
        ("launch",),
    ),
    # `train` and `probe` need --engine transformers.
    Tier("trainer", "models.aux_hidden_states live.for_trainer", needs=("live",)),
    # A step on the CPU is SGLang's own, and slower.
    Tier("cpu_adaptive", "cpu.adaptive.fast_path", seams.CPU_ADAPTIVE, ("cpu", "adaptive")),
]


def wanted(*, on_cpu: bool, is_enabled: bool) -> list[Tier]:
    """Under SGL_EAGLE3=0 the same command line must still parse, run, and keep its keys secret."""
    tiers = [each for each in TIERS if on_cpu or not each.name.startswith("cpu")]
    return [each for each in tiers if is_enabled or each.name in ("flags", "keys", "cpu")]


def install() -> None:
    tiers, missing = wanted(on_cpu=is_active(), is_enabled=not is_off("SGL_EAGLE3")), {}
    for each in tiers:
        can_run = each.name == "flags" if tier.IS_TOO_OLD else all(map(tier.is_live, each.needs))
        if can_run and (misfit := each.misfit()):
            missing[each.name] = misfit
        tier.states[each.name] = can_run and each.name not in missing
    hooks.apply(seam for each in tiers if tier.is_live(each.name) for seam in each.seams())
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
