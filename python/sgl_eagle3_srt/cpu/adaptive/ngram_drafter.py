"""Lookup's part of a step as two kernels. In torch it is 200 operators, a tenth of a CPU's step."""

import torch
from torch import Tensor

from sgl_eagle3.drafting import scoring
from sgl_eagle3.drafting.ngram import LONGEST_MATCH, NgramProposer
from sgl_eagle3.drafting.ngram_drafter import NgramDrafter
from sgl_eagle3_srt.cpu.kernels.graph import launch
from sgl_eagle3_srt.cpu.kernels.library import library

_CANDIDATE_FIELDS = 5


class CompiledNgramDrafter(NgramDrafter):
    def __init__(self, proposer: NgramProposer, device: str) -> None:
        super().__init__(proposer, device)
        counts, edges = self.scorer.counts, self.scorer.match_edges
        self._state = (
            *(proposer.text, proposer.after, proposer.capacity, proposer.after.shape[1]),
            *(proposer.factors, *proposer.factors.shape, LONGEST_MATCH),
            *(counts, counts.shape[1], edges, len(edges)),
            *(scoring.SURENESS_LEVELS, scoring.COST_UNITS),
        )
        self._offered: Tensor | None = None

    def tree(
        self, rows: Tensor, roots: Tensor, tokens: Tensor, parents: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._merge(rows, roots, tokens, _words(parents), scores)

    def chain(self, rows: Tensor, roots: Tensor, tokens: Tensor, scores: Tensor) -> Tensor:
        return self._merge(rows, roots, tokens, None, scores)[0]

    def accept(self, rows: Tensor, roots: Tensor, tokens: Tensor, counts: Tensor) -> None:
        offered, self._offered = self._offered, None
        given = map(_words, (rows, roots + 1, tokens, counts))
        each = 0 if offered is None else offered.shape[1]
        launch("note_accepted", *self._state, *given, *tokens.shape, offered, each)
        if offered is not None:
            self.scorer.fade()

    def _merge(
        self,
        rows: Tensor,
        roots: Tensor,
        tokens: Tensor,
        parents: Tensor | None,
        scores: Tensor,
    ) -> tuple[Tensor, Tensor]:
        requests, nodes = shape = tokens.shape
        self._offered = torch.empty(requests, 2 * nodes, _CANDIDATE_FIELDS, dtype=torch.long)
        merged = torch.empty(shape, dtype=torch.long), torch.empty(shape, dtype=torch.long)
        given = map(_words, (rows, roots + 1, tokens))
        self.looked_up = torch.empty(shape, dtype=torch.bool)
        self.costs, scores = torch.empty(shape, dtype=torch.long), scores.float().contiguous()
        outputs = self._offered, *merged, self.looked_up, self.costs
        launch("merge", *self._state, *given, parents, scores, *shape, *outputs)
        return merged


def fastest_ngram_drafter(proposer: NgramProposer, device: str) -> NgramDrafter:
    return (CompiledNgramDrafter if library() else NgramDrafter)(proposer, device)


def _words(tensor: Tensor) -> Tensor:
    return tensor.long().contiguous()
