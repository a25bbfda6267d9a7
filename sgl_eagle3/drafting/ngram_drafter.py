"""One decode step's use of lookup: merge it into the head's draft, then learn what was accepted."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
        # Of the latest merge: the nodes that the head had not drafted.
        self.looked_up = torch.empty(0, 0, dtype=torch.bool)

    def compile(self, most_drafts: int, is_tree: bool) -> None:
        """Builds whatever a step would otherwise build on first use."""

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
        merged, self.looked_up = self.scorer.best_tree(offer)
        return merged.tokens, merged.parents()

    def chain(self, rows: Tensor, roots: Tensor, tokens: Tensor) -> Tensor:
        certain = torch.ones_like(tokens, dtype=torch.float32)  # SGLang keeps no probabilities
        merged = self.scorer.best_chain(self._offer(rows, roots, Trees.chains(tokens), certain))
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
