"""One decode step's use of lookup: merge it into the head's draft, then learn what was accepted."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sgl_eagle3.drafting.device import to_device
from sgl_eagle3.drafting.ngram import NgramProposer
from sgl_eagle3.drafting.scoring import Candidates, CandidateScorer
from sgl_eagle3.drafting.tree import Beam, Trees


class NgramDrafter:
    """The reference, in torch.

    `rows` [requests] name the texts, and `roots` are the positions of their last tokens. All else
    is [requests, nodes].
    """

    def __init__(self, proposer: NgramProposer, device: str) -> None:
        self.proposer, self.scorer = proposer, CandidateScorer(device)
        self._candidates: Candidates | None = None
        # Of the latest merge: the nodes that the head had not drafted, and each node's cost.
        self.looked_up = torch.empty(0, 0, dtype=torch.bool)
        self.costs = torch.empty(0, 0, dtype=torch.long)

    def compile(self, most_drafts: int, is_tree: bool) -> None:
        """Builds whatever a step would otherwise build on first use."""

    def start(self, rows: Sequence[int], texts: Sequence[Sequence[int]]) -> None:
        """Gives rows to new texts, in as many launches as one takes. Nothing of the last stays."""
        pieces = self.proposer.in_pieces(rows, texts)
        (of_pieces, roots), counts = pieces[:, :2].T.long().contiguous(), pieces[:, 2].contiguous()
        self.proposer.clear(to_device(rows, pieces.device))
        # Pieces are hashed at once, so each one's neighbour must be in the ring by then.
        for hashed in (torch.zeros_like(counts), counts):
            self.accept(of_pieces, roots, pieces[:, 3:], hashed)

    def beam(
        self, rows: Tensor, roots: Tensor, tokens: Tensor, beam: Beam, scores: Tensor
    ) -> tuple[Tensor, Beam]:
        """As `tree`, from a beam and to one."""
        tokens, parents = self.tree(rows, roots, tokens, beam.parents(), scores)
        return tokens, Beam.with_parents(parents)

    def tree(
        self, rows: Tensor, roots: Tensor, tokens: Tensor, parents: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The merged tokens and their parents. A score is the head's probability of a path."""
        probabilities = scores / F.pad(scores, (1, 0), value=1).gather(1, parents)
        offer = self._offer(rows, roots, Trees.with_parents(tokens, parents), probabilities)
        merged, self.looked_up, self.costs = self.scorer.best_tree(offer)
        return merged.tokens, merged.parents()

    def chain(self, rows: Tensor, roots: Tensor, tokens: Tensor, scores: Tensor) -> Tensor:
        probabilities = scores / F.pad(scores, (1, -1), value=1)
        offer = self._offer(rows, roots, Trees.chains(tokens), probabilities)
        merged, self.costs = self.scorer.best_chain(offer)
        self.looked_up = merged.ne(tokens).cumsum(1) > 0
        return merged

    def accept(self, rows: Tensor, roots: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """The texts went on with the first `counts` of `tokens`."""
        self.proposer.append(rows, roots + 1, tokens, counts)
        if self._candidates is not None:
            self.scorer.learn(self._candidates, tokens, counts)
            self._candidates = None

    def _offer(self, rows: Tensor, roots: Tensor, head: Trees, chances: Tensor) -> Candidates:
        found = self.proposer.continuation(rows, roots + 1, head.tokens.shape[1])
        self._candidates = self.scorer.candidates(head, chances, found)
        return self._candidates
