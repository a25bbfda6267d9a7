"""The draft sizes of one launch, and the budgets of tokens that a step in each can verify."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self


class DraftSize(NamedTuple):
    steps: int  # of the head; with none, only lookup drafts
    nodes: int  # that are drafted for each request, the root included

    def fits_in(self, other: "DraftSize") -> bool:
        return self.steps <= other.steps and self.nodes <= other.nodes


class Choice(NamedTuple):
    size: DraftSize
    tokens: int  # that the target verifies for the whole batch, the roots included


NO_DRAFTS = DraftSize(0, 1)
_CHAINS = (DraftSize(1, 2), DraftSize(2, 3), DraftSize(4, 5))
_TREES = (DraftSize(1, 2), DraftSize(2, 4), DraftSize(3, 8))


class RaggedGraphs(NamedTuple):
    """Verify graphs that are keyed by a batch's tokens, however its requests share them."""

    tokens: Sequence[int]
    take_full_size: bool  # a backend may verify chains so, but not the launch's tree


@dataclass(frozen=True)
class Ladder:
    sizes: Sequence[DraftSize]  # from no drafts up to the launch's own
    batches: Sequence[int] = ()  # the numbers of requests that have graphs
    ragged_sizes: Sequence[DraftSize] = ()
    ragged_tokens: Sequence[int] = ()

    @classmethod
    def up_to(
        cls,
        full: DraftSize,
        topk: int,
        batches: Sequence[int] = (),
        ragged: RaggedGraphs | None = None,
        has_lookup: bool = False,
    ) -> Self:
        usual = _CHAINS if topk == 1 else _TREES
        dense = [size for size in usual if size.steps < full.steps and size.nodes < full.nodes]
        if ragged is None:
            return cls([NO_DRAFTS, *dense, full], batches)
        # These need no draft graph, and share all other graphs with the full size.
        short = [DraftSize(n, full.nodes) for n in range(not has_lookup, min(2, full.steps))]
        if ragged.take_full_size:
            return cls([NO_DRAFTS, *short, full], batches, [*short, full], ragged.tokens)
        trees = [size for size in dense if size.steps > 1]
        return cls([NO_DRAFTS, *short, *trees, full], batches, short, ragged.tokens)

    def budgets(self, size: DraftSize, requests: int) -> list[int]:
        """Rising. The last is the whole draft, which takes the usual graphs."""
        whole = requests * size.nodes
        if size not in self.ragged_sizes or not self.has_graph(requests):
            return [whole]
        return [*(tokens for tokens in self.ragged_tokens if requests <= tokens < whole), whole]

    def has_graph(self, requests: int) -> bool:
        return requests <= max(self.batches, default=0)

    def padded(self, requests: int) -> int:
        if not self.has_graph(requests):
            return requests
        return self.batches[bisect.bisect_left(self.batches, requests)]
