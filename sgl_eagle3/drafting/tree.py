"""A batch of draft trees, in the form that makes them easy to score and to prune."""

from typing import NamedTuple

import torch
from torch import Tensor


class Trees(NamedTuple):
    """The root is left out. Parents come before their children, and siblings differ."""

    tokens: Tensor  # [requests, nodes]
    lineage: Tensor  # [requests, nodes, nodes], bool: a node itself, and its ancestors

    @classmethod
    def chains(cls, tokens: Tensor) -> "Trees":
        requests, nodes = tokens.shape
        lineage = torch.ones(nodes, nodes, dtype=torch.bool, device=tokens.device).tril_()
        return cls(tokens, lineage.expand(requests, -1, -1))

    @classmethod
    def with_parents(cls, tokens: Tensor, parents: Tensor) -> "Trees":
        """The inverse of `parents`."""
        numbers = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
        lineage = (numbers[:, None] == numbers) | (parents[:, :, None] == numbers)
        for _ in range(max(0, len(numbers) - 2).bit_length()):  # each doubles the reach
            lineage = (lineage[..., None] & lineage[:, None]).any(2)
        return cls(tokens, lineage)

    def only(self, nodes: Tensor) -> "Trees":
        """The given [requests, count] nodes, which must include each one's ancestors."""
        requests = torch.arange(len(nodes), device=nodes.device)[:, None, None]
        lineage = self.lineage[requests, nodes[:, :, None], nodes[:, None]]
        return Trees(self.tokens.gather(1, nodes), lineage)

    def parents(self) -> Tensor:
        """[requests, nodes], counting the root as 0 and the nodes from 1."""
        numbers = torch.arange(1, self.tokens.shape[1] + 1, device=self.tokens.device)
        return (self.lineage.tril(-1) * numbers).amax(-1)

    def along(self, values: Tensor) -> Tensor:
        """Sums each node's value with its ancestors'."""
        return (self.lineage * values[:, None]).sum(-1)
