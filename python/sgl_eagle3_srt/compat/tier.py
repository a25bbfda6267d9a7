"""A tier is a part of the plugin that is probed, applied and reported on its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from sgl_eagle3_srt.compat.hooks import Seam


@dataclass(frozen=True)
class Tier:
    name: str
    seams: Sequence[Seam]
    needs: tuple[str, ...] = ()  # tiers that come before it in tiers.py


# By name, each tier that this process wanted, and whether its hooks are applied.
states: dict[str, bool] = {}


def is_live(name: str) -> bool:
    return states.get(name, False)
