"""A tier is a part of the plugin that is probed, applied and reported on its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from packaging.version import Version

from sgl_eagle3.errors import sanitized
from sgl_eagle3_srt.compat.hooks import Seam, declared_in

SGLANG_VERSION = Version(version("sglang")).release
OLDEST_SGLANG = (0, 5, 23)
# A build from a checkout without tags calls itself 0.0.0.
IS_TOO_OLD = any(SGLANG_VERSION) and SGLANG_VERSION < OLDEST_SGLANG


@dataclass(frozen=True)
class Tier:
    name: str
    modules: str  # of ours, whose hooks it applies in this order
    relies_on: Sequence[Seam] = ()
    needs: tuple[str, ...] = ()  # tiers that are applied before it

    def seams(self) -> list[Seam]:
        hooks = [hook for module in self.modules.split() for hook in declared_in(module)]
        return [*hooks, *self.relies_on]

    def misfit(self) -> str | None:
        """The first thing that the installed SGLang lacks. Imports our modules, and no more."""
        name = "an import"
        try:
            for seam in self.seams():
                name = seam.target.rpartition(".")[2]
                seam.probe()
        except Exception as error:
            return f"{name}: {sanitized(error)}"
        return None


# By name, each tier that this process wanted, and whether its hooks are applied.
states: dict[str, bool] = {}


def is_live(name: str) -> bool:
    return states.get(name, False)
