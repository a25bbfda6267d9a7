"""A batch of draft trees: as the head's beam search gives them, and as they are easy to prune."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Beam(NamedTuple):
    """Candidate c is a child of candidate expanded[c // topk], where -1 is the root."""

    expanded: Tensor  # [requests, 1 + topk x (steps - 1)]
    kept: Tensor  # [requests, nodes]: the candidate that each node is
    topk: int

    @classmethod
    def with_parents(cls, parents: Tensor) -> "Beam":
        """With a topk and as many steps as it has nodes, a search can make any tree."""
        nodes = parents.shape[1]
        kept = torch.arange(nodes, device=parents.device).add(parents, alpha=nodes)
        return cls(F.pad(kept, (1, cls.width(nodes) - 1 - nodes), value=-1), kept, nodes)

    @staticmethod
    def width(nodes: int) -> int:
        """Of `expanded`, in such a search."""
        return 1 + nodes * max(1, nodes - 1)

    def parents(self) -> Tensor:
        """[requests, nodes], counting the root as 0 and the nodes from 1."""
        expanded, kept, topk = self
        is_parent = expanded.gather(1, kept // topk)[:, :, None] == kept[:, None]
        return (is_parent * torch.arange(1, kept.shape[1] + 1, device=kept.device)).sum(-1)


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
