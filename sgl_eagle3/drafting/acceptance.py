"""What tokens have lately earned in one draft size, when spent on the likeliest nodes."""

import numpy as np

from sgl_eagle3.drafting.sizes import DraftSize
from sgl_eagle3.drafting.step_costs import Array

_LEVELS = 64
_CHANCES = np.linspace(1, 0, _LEVELS + 1)
_HOPED_CHANCE = 0.75  # of a node, before any was seen; beyond the head, a quarter of that
# In rounds, each a step of one request.
_MEMORY, _LEAST_MEMORY = 256, 4
_SHORT_REST = 8  # steps
_MEMORY_STEPS = 32  # a large batch has more rounds in one step


class Acceptance:
    def __init__(self, size: DraftSize) -> None:
        self._nodes = np.zeros(_LEVELS + 1)  # of a round, by chance, the likeliest first
        self._rounds = 0.0
        self._accepted = self._promised = float(_LEAST_MEMORY)
        depths = np.arange(1, size.nodes)
        self._count((_HOPED_CHANCE**depths / np.where(depths > size.steps, 4, 1))[None])
        self._rounds = _LEAST_MEMORY

    @property
    def trust(self) -> float:
        """Drafts accepted over drafts promised. Without lookup, chances are the head's own word."""
        return self._accepted / self._promised

    def drafts_accepted(self, verified: Array) -> Array:
        """For each request, if each has that many drafts verified on average."""
        nodes, earned = self._nodes.cumsum(), (self._nodes * _CHANCES).cumsum()
        return self.trust * np.interp(verified, np.append(0, nodes), np.append(0, earned))

    def observe(self, chances: Array, verified: int, accepted: int) -> None:
        """`chances` are [requests, drafts]. The nodes that were left out count too."""
        self._count(chances)
        promised = -np.sort(-chances, axis=None)[:verified].sum()
        kept = 1 - min(promised / _MEMORY, 1 / _MEMORY_STEPS)
        self._accepted = kept * self._accepted + accepted
        self._promised = kept * self._promised + promised

    def rest(self, steps: int) -> None:
        """The longer a size has not run, the less its past counts beside its next steps."""
        if steps > _SHORT_REST:
            self._rounds = min(self._rounds, max(_LEAST_MEMORY, 2 * _MEMORY / steps))
            self._accepted, self._promised = self.trust * self._rounds, self._rounds

    def _count(self, chances: Array) -> None:
        rounds = len(chances)
        levels = np.rint((1 - chances.ravel()) * _LEVELS).astype(int)
        self._rounds = min(self._rounds + rounds, max(_MEMORY, _MEMORY_STEPS * rounds))
        seen = np.bincount(levels, minlength=_LEVELS + 1)
        self._nodes += (seen - rounds * self._nodes) / self._rounds
