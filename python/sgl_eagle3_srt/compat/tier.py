"""A tier is a part of the plugin that is probed, applied and reported on its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from packaging.version import Version

from sgl_eagle3_srt.compat.hooks import Seam

SGLANG_VERSION = Version(version("sglang")).release
OLDEST_SGLANG = (0, 5, 23)
# A build from a checkout without tags calls itself 0.0.0.
IS_TOO_OLD = any(SGLANG_VERSION) and SGLANG_VERSION < OLDEST_SGLANG


@dataclass(frozen=True)
class Tier:
    name: str
    seams: Sequence[Seam]
    needs: tuple[str, ...] = ()  # tiers that come before it in tiers.py


# By name, each tier that this process wanted, and whether its hooks are applied.
states: dict[str, bool] = {}
# The names of those without which drafts could change a reply.
for_exact_replies: list[str] = []


def is_live(name: str) -> bool:
    return states.get(name, False)
