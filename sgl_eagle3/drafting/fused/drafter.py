"""Lookup's part of a step in three launches: the merge, the accepted tokens, and the counts."""

from typing import Any

import torch
import triton
from torch import Tensor

from sgl_eagle3.drafting.fused import kernels
from sgl_eagle3.drafting.fused.ngram import NgramTables
from sgl_eagle3.drafting.fused.scoring import FIELDS, MOST_NODES, Scorer
from sgl_eagle3.drafting.ngram import NgramProposer
from sgl_eagle3.drafting.ngram_drafter import NgramDrafter
from sgl_eagle3.drafting.scoring import COST_UNITS, chances_of
from sgl_eagle3.drafting.tree import Beam

_FEWEST_LANES = 16
_HIGHEST_COST = 12 * COST_UNITS  # whose chance rounds to 0


class FusedNgramDrafter(NgramDrafter):
    """Leaves to torch the drafts that `compile` has not prepared it for, so no step compiles."""

    def __init__(self, proposer: NgramProposer, device: str) -> None:
        super().__init__(proposer, device)
        text, after, counts = proposer.text, proposer.after, self.scorer.counts
        self._texts = NgramTables(text, after, proposer.factors, text.shape[1], after.shape[1])
        tally = torch.zeros_like(counts, dtype=torch.int32)
        self._scorer = Scorer(counts, self.scorer.match_edges, tally)
        self._chances = chances_of(torch.arange(_HIGHEST_COST + 1, device=device))
        self._no_offer = self._offered = torch.empty(1, dtype=torch.long, device=device)
        self._block, self._is_tree = 0, False

    def compile(self, most_drafts: int, is_tree: bool) -> None:
        """Runs a step before any text starts. Smaller drafts need no kernels of their own."""
        lanes = triton.next_power_of_2(max(_FEWEST_LANES, most_drafts))
        self._block, self._is_tree = min(lanes, MOST_NODES), is_tree
        zero = torch.zeros_like(self._no_offer)
        token = zero[:, None]
        if is_tree:
            self.beam(zero, zero, token, Beam.with_parents(token), token + 1)
        self.chain(zero, zero, token, token + 1)  # a tree's smallest sizes are chains
        self._offered = self._no_offer
        self.accept(zero, zero, token, zero)  # none is accepted, and nothing is learnt

    def beam(
        self, rows: Tensor, roots: Tensor, tokens: Tensor, beam: Beam, scores: Tensor
    ) -> tuple[Tensor, Beam]:
        requests, count = tokens.shape
        if not self._is_tree or count > self._block:
            return super().beam(rows, roots, tokens, beam, scores)
        outputs, width = self._new_outputs(tokens), Beam.width(count)
        kept, expanded = (self._no_offer.new_empty(requests, size) for size in (count, width))
        kernels.merge_beam[(requests,)](
            *self._arguments(rows, roots, tokens, torch.long),
            *(*_strided(beam.expanded, torch.long), *_strided(beam.kept, torch.long), beam.topk),
            *_strided(scores, torch.float32),
            *(*outputs, kept, expanded, width, self._block),
        )
        return outputs[1], Beam(expanded, kept, count)

    def chain(self, rows: Tensor, roots: Tensor, tokens: Tensor, scores: Tensor) -> Tensor:
        if tokens.shape[1] > self._block:
            return super().chain(rows, roots, tokens, scores)
        outputs = self._new_outputs(tokens)
        kernels.merge_chain[(len(tokens),)](
            *self._arguments(rows, roots, tokens, torch.long),
            *_strided(scores, torch.float32),
            *(self._chances, _HIGHEST_COST, *outputs, self._block),
        )
        return outputs[1]

    def accept(self, rows: Tensor, roots: Tensor, tokens: Tensor, counts: Tensor) -> None:
        offered, self._offered = self._offered, self._no_offer
        if self._candidates is not None or not self._block or tokens.shape[1] > self._block + 1:
            return super().accept(rows, roots, tokens, counts)
        learns = offered is not self._no_offer
        kernels.note_accepted[(len(tokens),)](
            *self._arguments(rows, roots, tokens, torch.int32),
            *(counts.int().contiguous(), offered, int(learns), self._block),
        )
        if learns:
            self.scorer.add(self._scorer.tally)

    def _arguments(
        self, rows: Tensor, roots: Tensor, tokens: Tensor, dtype: torch.dtype
    ) -> tuple[Any, ...]:
        """The types are those of SGLang's decode step. Others cost a cast, and no compilation."""
        rows, roots = rows.long().contiguous(), roots.long().contiguous()
        return self._texts, self._scorer, rows, roots, *_strided(tokens, dtype), tokens.shape[1]

    def _new_outputs(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """For the candidates, the merged tokens, which of those were looked up, and their costs."""
        self._offered = self._no_offer.new_empty(len(tokens), 2, FIELDS.value, self._block)
        self.looked_up = tokens.new_empty(tokens.shape, dtype=torch.bool)
        merged, self.costs = (self._no_offer.new_empty(tokens.shape) for _ in range(2))
        return self._offered, merged, self.looked_up, self.costs


def _strided(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, int]:
    """The first columns of a wider tensor need no copy."""
    tensor = tensor.to(dtype)
    tensor = tensor if tensor.stride(1) == 1 else tensor.contiguous()
    return tensor, tensor.stride(0)
