"""One request's tree of candidates: what they cost, and which of them were right.

A tree has a lane for each node, and a bit for each of a node's ancestors.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sgl_eagle3.drafting import scoring
from sgl_eagle3.drafting.fused.ngram import NgramTables, continuation, longest_match

MOST_NODES = 64  # the bits of a word
# Kept from a merge until its outcome is known: tokens, depths, cells and ancestors.
FIELDS = tl.constexpr(4)
# Above any path's cost, and low enough to share 32 bits with a candidate's number.
NEVER = tl.constexpr(1 << 23)

_ELSEWHERE = tl.constexpr(scoring.ELSEWHERE)
_RIVAL = tl.constexpr(scoring.RIVAL)
_SHARED = tl.constexpr(scoring.SHARED)
_FIRST_OWN = tl.constexpr(scoring.FIRST_OWN)
_LATER_OWN = tl.constexpr(scoring.LATER_OWN)
_EDGES = tl.constexpr(len(scoring.MATCH_EDGES))
_LEVELS = tl.constexpr(scoring.SURENESS_LEVELS)
_COST_UNITS = tl.constexpr(scoring.COST_UNITS)
_CELLS = tl.constexpr(scoring.CELLS)
_TALLY_BLOCK = tl.constexpr(triton.next_power_of_2(2 * scoring.CELLS))


class Scorer(NamedTuple):
    """Of a `CandidateScorer`. No kernel writes the counts, which all programs read."""

    counts: Any
    match_edges: Any
    tally: Any  # int32, in the counts' shape: the hits and tries of the step under way


@triton.jit
def offer(
    texts: NgramTables,
    scorer: Scorer,
    row: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    ancestors: tl.tensor,
    probabilities: tl.tensor,
    count: tl.tensor,
    candidates: tl.tensor,
    block: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The continuation, the head's nodes that lie on it, the head's costs and its own."""
    nodes = tl.arange(0, block)
    is_node = nodes < count
    start, matched = longest_match(texts, row, length)

    depths = above(ancestors, tl.full([block], 1, tl.int32), block)
    differs = tokens != continuation(texts, row, length, start, depths)
    is_on_path = is_node & (ancestors & packed(differs, block) == 0)
    is_shared = is_on_path & ~differs
    kinds = tl.where(is_shared, _SHARED, tl.where(is_on_path, _RIVAL, _ELSEWHERE))
    # An underflow gives 0 / 0, which counts as 0.
    sureness = tl.sqrt_rn(tl.where(probabilities > 0, probabilities, 0.0)) * _LEVELS
    cells = _cells(scorer, kinds, matched + depths) + tl.minimum(sureness, _LEVELS - 1).to(tl.int32)
    costs = _costs(scorer, cells)
    _keep(candidates, tokens, depths, tl.where(is_node, cells, -1), ancestors, block)

    found, chain = continuation(texts, row, length, start, nodes), bits(nodes) - 1
    shared = tl.sum(is_shared.to(tl.int32), 0)
    is_own = is_node & (nodes >= shared)
    cells = _cells(scorer, tl.where(nodes > shared, _LATER_OWN, _FIRST_OWN), matched + nodes)
    own_costs = tl.where(is_own, _costs(scorer, cells), 0)
    _keep(candidates + FIELDS * block, found, nodes, tl.where(is_own, cells, -1), chain, block)

    own_costs += above(chain, own_costs, block) + tl.sum(tl.where(is_shared, costs, 0), 0)
    costs += above(ancestors, costs, block)
    return found, is_shared, tl.where(is_node, costs, NEVER), tl.where(is_own, own_costs, NEVER)


@triton.jit
def clear_tally(scorer: Scorer) -> None:
    cells = tl.arange(0, _TALLY_BLOCK)
    tl.store(scorer.tally + cells, 0, cells < 2 * _CELLS)


@triton.jit
def tally(
    scorer: Scorer, candidates: tl.tensor, tokens: tl.tensor, count: tl.tensor, block: tl.constexpr
) -> None:
    """Of the head's nodes, or of the continuation's. Whole numbers add up alike in any order."""
    fields = candidates + tl.arange(0, block)
    depths, cells = tl.load(fields + block), tl.load(fields + 2 * block)
    wrong = tl.load(fields) != tl.load(tokens + depths, depths < count, other=-1)
    is_reached = tl.load(fields + 3 * block) & packed(wrong, block) == 0
    tried = is_reached & (depths < count) & (cells >= 0)
    tl.atomic_add(scorer.tally + cells, 1, tried & ~wrong, sem="relaxed")
    tl.atomic_add(scorer.tally + _CELLS + cells, 1, tried, sem="relaxed")


@triton.jit
def _keep(
    candidates: tl.tensor,
    tokens: tl.tensor,
    depths: tl.tensor,
    cells: tl.tensor,  # -1 for a lane that counts nowhere
    ancestors: tl.tensor,
    block: tl.constexpr,
) -> None:
    fields = candidates + tl.arange(0, block)
    tl.store(fields, tokens)
    tl.store(fields + block, depths)
    tl.store(fields + 2 * block, cells)
    tl.store(fields + 3 * block, ancestors)


@triton.jit
def _cells(scorer: Scorer, kinds: tl.tensor, matched: tl.tensor) -> tl.tensor:
    edges = tl.load(scorer.match_edges + tl.arange(0, _EDGES))
    match = tl.sum((edges[None, :] < matched[:, None]).to(tl.int32), 1)
    return (kinds * (_EDGES + 1) + tl.where(kinds == _ELSEWHERE, 0, match)) * _LEVELS


@triton.jit
def _costs(scorer: Scorer, cells: tl.tensor) -> tl.tensor:
    hits, tries = tl.load(scorer.counts + cells), tl.load(scorer.counts + _CELLS + cells)
    return (tl.log(tl.div_rn(tries, hits)) * _COST_UNITS).to(tl.int32)  # `/` would approximate


@triton.jit
def bits(nodes: tl.tensor) -> tl.tensor:
    return tl.full(nodes.shape, 1, tl.int64) << nodes.to(tl.int64)


@triton.jit
def ancestors_of(parents: tl.tensor, count: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """`parents` count the root as 0 and the nodes from 1."""
    farthest = parents - 1
    ancestors = tl.where(farthest >= 0, bits(tl.maximum(farthest, 0)), 0)
    reach = 1
    while reach < count - 1:
        is_farthest = farthest[:, None] == tl.arange(0, block)[None, :]
        ancestors |= tl.sum(tl.where(is_farthest, ancestors[None, :], 0), 1)
        farthest = tl.max(tl.where(is_farthest, farthest[None, :], -1), 1)
        reach *= 2
    return ancestors


@triton.jit
def unpacked(ancestors: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """[nodes, nodes], bool."""
    return ancestors[:, None] & bits(tl.arange(0, block))[None, :] != 0


@triton.jit
def packed(chosen: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """One word, with the bits of the chosen nodes."""
    return tl.sum(tl.where(chosen, bits(tl.arange(0, block)), 0), 0)


@triton.jit
def above(ancestors: tl.tensor, values: tl.tensor, block: tl.constexpr) -> tl.tensor:
    """Sums the values of each node's ancestors."""
    return tl.sum(tl.where(unpacked(ancestors, block), values[None, :], 0), 1)
