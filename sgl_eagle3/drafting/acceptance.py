"""What tokens have lately earned in one draft size, when spent on the likeliest nodes.

A round, which is one request's step, is worth the logarithm of its tokens. Every request has to
reach its own end, so an eighth token for one saves far fewer steps than a second for another.
"""

import numpy as np

from sgl_eagle3.drafting.sizes import DraftSize
from sgl_eagle3.drafting.step_costs import Array

_LEVELS = 64  # of chance
_HOPED_CHANCE = 0.75  # of a node, before any was seen; beyond the head, a quarter of that
_MEMORY, _LEAST_MEMORY = 256, 4  # rounds
_MEMORY_STEPS = 32  # a large batch has more rounds in one step
_SHORT_REST = 8  # steps


def worths(chances: Array) -> Array:
    """[requests x drafts]: what each node adds to its round, after the likelier ones."""
    rounds = np.log1p(chances.cumsum(1))
    rounds[:, 1:] -= rounds[:, :-1].copy()
    return rounds.ravel()


class Acceptance:
    def __init__(self, size: DraftSize) -> None:
        # Of a mean round, by chance, the likeliest first: how many nodes, and their worth.
        self._nodes, self._worth = np.zeros((2, _LEVELS + 1))
        self._rounds = 0.0
        self._accepted = self._promised = float(_LEAST_MEMORY)
        depths = np.arange(1, size.nodes)
        self._count((_HOPED_CHANCE**depths / np.where(depths > size.steps, 4, 1))[None])
        self._rounds = _LEAST_MEMORY

    @property
    def trust(self) -> float:
        """Drafts accepted over drafts promised. Without lookup, chances are the head's own word."""
        return self._accepted / self._promised

    def worth(self, verified: Array) -> Array:
        """Of a round, if each request has that many drafts verified on average."""
        nodes, worth = (np.append(0, each.cumsum()) for each in (self._nodes, self._worth))
        return np.log1p(self.trust * np.expm1(np.interp(verified, nodes, worth)))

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
        for mean, weights in ((self._nodes, None), (self._worth, worths(chances))):
            mean += (np.bincount(levels, weights, _LEVELS + 1) - rounds * mean) / self._rounds
