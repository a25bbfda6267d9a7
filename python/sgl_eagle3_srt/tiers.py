"""Every tier, in the order in which they are applied. Each folder's seams.py defines its own."""

from sgl_eagle3_srt.adaptive.seams import ADAPTIVE
from sgl_eagle3_srt.base.seams import FLAGS, REPORTS
from sgl_eagle3_srt.compat.tier import Tier
from sgl_eagle3_srt.cpu.seams import (
    CPU,
    CPU_8_BITS,
    CPU_ADAPTIVE,
    CPU_DISTRIBUTED,
    CPU_SPECULATION,
)
from sgl_eagle3_srt.launch.seams import LAUNCH
from sgl_eagle3_srt.live.seams import KEYS, LIVE, RECORDING
from sgl_eagle3_srt.speculative.seams import ALL_REDUCE, SPECULATIVE
from sgl_eagle3_srt.streams.seams import STREAMS
from sgl_eagle3_srt.weight_sync.seams import WEIGHT_SYNC
from sgl_eagle3_srt.workarounds.seams import WORKAROUNDS


def wanted(*, on_cpu: bool, is_enabled: bool) -> list[Tier]:
    """Under SGL_EAGLE3=0 the same command line must still parse, run, and keep its keys secret."""
    tiers = [*FLAGS, KEYS]
    if on_cpu:
        tiers += [CPU, CPU_SPECULATION, CPU_8_BITS, CPU_DISTRIBUTED]
    if is_enabled:
        tiers += [LAUNCH, *REPORTS, *WORKAROUNDS, *STREAMS, SPECULATIVE, ALL_REDUCE]
        tiers += [ADAPTIVE, WEIGHT_SYNC, RECORDING, LIVE]
        tiers += [CPU_ADAPTIVE] if on_cpu else []
    return tiers
