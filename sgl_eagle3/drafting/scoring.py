"""Merges a looked-up continuation into the head's draft, by each token's measured chance.

Every candidate falls in a cell: how it stands to the continuation, how long the match is, and how
sure the head is. A cell counts how often its candidates were right when their parent was. The
accepted text shows that for the candidates that were left out too, so nothing needs exploring.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sgl_eagle3.drafting.ngram import Continuation
from sgl_eagle3.drafting.tree import Trees

# A head's token off the continuation's path, beside its token, or the same; then the
# continuation's own tokens, where it leaves the head's tree and further on.
ELSEWHERE, RIVAL, SHARED, FIRST_OWN, LATER_OWN = range(5)
MATCH_EDGES = (0, 1, 2, 3, 5, 8, 14, 23)
SURENESS_LEVELS = 12  # even in the square root of the head's probability
CELLS = (LATER_OWN + 1) * (len(MATCH_EDGES) + 1) * SURENESS_LEVELS

_PRIOR_TRIES = 8
_HALF_LIFE_STEPS = 1024
COST_UNITS = 256  # whole numbers add up alike in any order, and so on every rank
_NEVER = 1 << 40


class Candidates(NamedTuple):
    """The head's nodes, and then as many of the continuation."""

    trees: Trees
    depths: Tensor  # [requests, candidates], from 0
    cells: Tensor
    repeats: Tensor  # bool: the continuation's tokens that the head has drafted already


class CandidateScorer:
    def __init__(self, device: str) -> None:
        chances = _prior()
        self._prior = _PRIOR_TRIES * torch.stack([chances, torch.ones_like(chances)]).to(device)
        self.counts = self._prior.clone()  # [hits and tries, cells]
        self.match_edges = torch.tensor(MATCH_EDGES, device=device)
        self._steps = 0

    def candidates(self, head: Trees, probabilities: Tensor, found: Continuation) -> Candidates:
        """`probabilities` are the head's for each node, given its parent."""
        count = head.tokens.shape[1]
        head_depths = head.lineage.sum(-1) - 1
        differs = head.tokens != found.tokens.gather(1, head_depths)
        strays = head.along(differs)
        is_shared = strays == 0
        own_depths = torch.arange(count, device=strays.device).expand_as(strays)
        past_shared = own_depths - is_shared.sum(1, keepdim=True)

        own = Trees.chains(found.tokens).lineage & (past_shared >= 0)[:, None]
        own = torch.cat([is_shared[:, None].expand_as(own), own], 2)
        lineage = torch.cat([F.pad(head.lineage, (0, count)), own], 1)
        trees = Trees(torch.cat([head.tokens, found.tokens], 1), lineage)

        depths = torch.cat([head_depths, own_depths], 1)
        kinds = [(strays == differs).long() + is_shared, (past_shared > 0) + FIRST_OWN]
        kind = torch.cat(kinds, 1)
        match = torch.bucketize((found.matched + depths) * (kind > ELSEWHERE), self.match_edges)
        sureness = (probabilities.sqrt() * SURENESS_LEVELS).long().clamp(0, SURENESS_LEVELS - 1)
        cells = (kind * (len(MATCH_EDGES) + 1) + match) * SURENESS_LEVELS
        cells[:, :count] += sureness
        return Candidates(trees, depths, cells, F.pad(past_shared < 0, (count, 0)))

    def best_tree(self, candidates: Candidates) -> tuple[Trees, Tensor, Tensor]:
        """As many nodes as the head drafted, the likeliest first; if looked up; their costs."""
        # No child costs less than its parent, and a stable sort keeps the parent first in a tie.
        costs, kept = (each.chunk(2, 1)[0] for each in self._costs(candidates).sort(stable=True))
        return candidates.trees.only(kept), kept >= kept.shape[1], costs.contiguous()

    def best_chain(self, candidates: Candidates) -> tuple[Tensor, Tensor]:
        """The head's chain or the continuation, whichever promises more, and its nodes' costs."""
        head, found = candidates.trees.tokens.chunk(2, 1)
        of_head, of_found = self._costs(candidates).chunk(2, 1)
        have_parted = head.eq(found).cumprod(1) == 0
        gain = (chances_of(of_found) - chances_of(of_head)) * have_parted
        is_own = have_parted & (gain.sum(1, keepdim=True) > 0)
        return torch.where(is_own, found, head), torch.where(is_own, of_found, of_head)

    def learn(self, candidates: Candidates, tokens: Tensor, counts: Tensor) -> None:
        """The first `counts` of each row of `tokens` are what the target went on with."""
        trees, depths, cells, repeats = candidates
        wrong = trees.tokens != tokens.gather(1, depths)
        tried = (trees.along(wrong) == wrong) & (depths < counts[:, None]) & ~repeats
        outcomes = torch.stack([tried & ~wrong, tried]).flatten(1).float()
        self.add(torch.zeros_like(self.counts).index_add_(1, cells.flatten(), outcomes))

    def add(self, tally: Tensor) -> None:
        """A step's hits and tries. Summed apart from the counts, they round alike on every rank."""
        self.counts += tally
        self.fade()

    def fade(self) -> None:
        self._steps += 1
        if self._steps % _HALF_LIFE_STEPS == 0:
            self.counts.lerp_(self._prior, 0.5)

    def _costs(self, candidates: Candidates) -> Tensor:
        """Minus the logarithm of the chance that a node is accepted."""
        hits, tries = self.counts[:, candidates.cells]
        costs = ((tries / hits).log() * COST_UNITS).long()
        return candidates.trees.along(costs).masked_fill_(candidates.repeats, _NEVER)


def chances_of(costs: Tensor) -> Tensor:
    """In whole numbers, where certainty is the square of `COST_UNITS`."""
    return (COST_UNITS**2 * (costs / -COST_UNITS).exp()).long()


def _prior() -> Tensor:
    """Where the counts start: as if head and lookup were independent, and the head calibrated."""
    head = ((torch.arange(SURENESS_LEVELS) + 0.5) / SURENESS_LEVELS).square()
    matched = torch.tensor([*MATCH_EDGES, 2 * MATCH_EDGES[-1]])[:, None]
    found = (matched + 0.02) / (matched + 4)
    chances = {
        ELSEWHERE: head,
        RIVAL: head * (1 - found),
        SHARED: 1 - (1 - head) * (1 - found),
        FIRST_OWN: found.square(),
        LATER_OWN: found,
    }
    return torch.stack(torch.broadcast_tensors(*chances.values())).flatten()
