"""The entry point that SGLang calls in each of its processes: all hooks, or none."""

import logging
import multiprocessing
from importlib.metadata import version

from sgl_eagle3.errors import UserError
from sgl_eagle3.variables import is_off
from sgl_eagle3_srt import hooks, seams, versions

logger = logging.getLogger(__name__)

applied: list[hooks.Seam] = []


def install() -> None:
    from sglang.srt.platforms import current_platform

    from sgl_eagle3_srt.cpu.platform import PortableCpuPlatform

    wanted = [
        *seams.FLAGS,
        *(seams.CPU_PLATFORM if isinstance(current_platform, PortableCpuPlatform) else ()),
        *(() if is_off("SGL_EAGLE3") else seams.EAGLE3),
    ]
    if problems := hooks.broken(wanted):
        if multiprocessing.parent_process() is None:
            logger.error(
                "sgl-eagle3: no hooks applied, so EAGLE3 runs unchecked: SGLang %s differs at\n"
                "  %s\n  remedy: install SGLang %s, or a newer sgl-eagle3",
                version("sglang"),
                "\n  ".join(problems),
                " or ".join(versions.TESTED),
            )
        return
    for seam in wanted:
        seam.apply()
    applied.extend(wanted)


def require_cpu_platform() -> None:
    if not set(seams.CPU_PLATFORM) <= set(applied):
        raise UserError(
            "the CPU platform of sgl-eagle3 is active, but its hooks are not applied",
            "see the error above, if any; SGLANG_PLUGINS must list sgl_eagle3, and a script "
            "must call sglang.srt.plugins.load_plugins() first. SGL_EAGLE3_CPU=0 turns it off",
        )
