"""Lookup's part of a step as two kernels. In torch it is 200 operators, a tenth of a CPU's step."""

import torch
from torch import Tensor

from sgl_eagle3.drafting import merging
from sgl_eagle3.drafting.hybrid import Hybrid
from sgl_eagle3.drafting.lookup import LONGEST_MATCH, Lookup
from sgl_eagle3_srt.cpu.kernels.graph import launch

_CANDIDATE_FIELDS = 5


class CompiledHybrid(Hybrid):
    def __init__(self, lookup: Lookup, device: str) -> None:
        super().__init__(lookup, device)
        counts, edges = self.merger.counts, self.merger.match_edges
        state = (
            *(lookup.text, lookup.after, lookup.capacity, lookup.after.shape[1]),
            *(lookup.factors, *lookup.factors.shape, LONGEST_MATCH),
            *(counts, counts.shape[1], edges, len(edges)),
            *(merging.SURENESS_LEVELS, merging.COST_UNITS),
        )
        self._state = [each.data_ptr() if isinstance(each, Tensor) else each for each in state]
        self._offered: Tensor | None = None

    def tree(
        self, rows: Tensor, lengths: Tensor, tokens: Tensor, parents: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._merge(rows, lengths, tokens, _words(parents), scores.float().contiguous())

    def chain(self, rows: Tensor, lengths: Tensor, tokens: Tensor) -> Tensor:
        return self._merge(rows, lengths, tokens, None, None)[0]

    def accept(self, rows: Tensor, lengths: Tensor, tokens: Tensor, counts: Tensor) -> None:
        offered, self._offered = self._offered, None
        given = map(_words, (rows, lengths, tokens, counts))
        each = 0 if offered is None else offered.shape[1]
        launch("note_accepted", *self._state, *given, *tokens.shape, offered, each)
        if offered is not None:
            self.merger.fade()

    def _merge(
        self,
        rows: Tensor,
        lengths: Tensor,
        tokens: Tensor,
        parents: Tensor | None,
        scores: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        requests, nodes = shape = tokens.shape
        self._offered = torch.empty(requests, 2 * nodes, _CANDIDATE_FIELDS, dtype=torch.long)
        merged = torch.empty(shape, dtype=torch.long), torch.empty(shape, dtype=torch.long)
        given = map(_words, (rows, lengths, tokens))
        launch("merge", *self._state, *given, parents, scores, *shape, self._offered, *merged)
        return merged


def _words(tensor: Tensor) -> Tensor:
    return tensor.long().contiguous()
