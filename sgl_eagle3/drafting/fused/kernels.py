"""A step's kernels: one merges, and one notes what was accepted. A program is a request.

Triton compiles anew for a number that is 1 or a multiple of 16, and for an address that is not
aligned. Every argument that comes from a batch is exempt from that.
"""

import triton
import triton.language as tl

from sgl_eagle3.drafting.fused.ngram import NgramTables, append
from sgl_eagle3.drafting.fused.scoring import (
    FIELDS,
    Scorer,
    ancestors_of,
    bits,
    clear_tally,
    offer,
    tally,
    unpacked,
)

_BATCH = ["rows", "roots", "tokens", "tokens_stride", "count"]
_SCORES = ["scores", "scores_stride"]
_BEAM = ["expanded", "expanded_stride", "kept", "kept_stride", "topk"]


@triton.jit(do_not_specialize=[*_BATCH, *_SCORES])
def merge_chain(
    texts: NgramTables,
    scorer: Scorer,
    rows: tl.tensor,
    roots: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    count: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    chances: tl.tensor,  # by cost; a table, because Triton's `exp` only approximates torch's
    highest_cost: tl.tensor,
    candidates: tl.tensor,
    merged: tl.tensor,
    looked_up: tl.tensor,
    merged_costs: tl.tensor,
    block: tl.constexpr,
) -> None:
    request, nodes = tl.program_id(0), tl.arange(0, block)
    is_node = nodes < count
    if request == 0:
        clear_tally(scorer)
    head = tl.load(tokens + request * tokens_stride + nodes, is_node, other=0)
    row, length = tl.load(rows + request), tl.load(roots + request) + 1
    probabilities = _given_parents(scores + request * scores_stride, nodes, is_node, block)
    candidates += request * 2 * FIELDS * block
    found, is_shared, costs, own_costs = offer(
        texts, scorer, row, length, head, bits(nodes) - 1, probabilities, count, candidates, block
    )

    of_head = tl.load(chances + tl.minimum(costs, highest_cost))
    of_found = tl.load(chances + tl.minimum(own_costs, highest_cost))
    is_own = ~is_shared & (tl.sum(tl.where(is_shared, 0, of_found - of_head), 0) > 0)
    tl.store(merged + request * count + nodes, tl.where(is_own, found, head), is_node)
    tl.store(looked_up + request * count + nodes, is_own, is_node)
    tl.store(merged_costs + request * count + nodes, tl.where(is_own, own_costs, costs), is_node)


@triton.jit(do_not_specialize=[*_BATCH, *_BEAM, *_SCORES, "width"])
def merge_beam(
    texts: NgramTables,
    scorer: Scorer,
    rows: tl.tensor,
    roots: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    count: tl.tensor,
    expanded: tl.tensor,
    expanded_stride: tl.tensor,
    kept: tl.tensor,
    kept_stride: tl.tensor,
    topk: tl.tensor,
    scores: tl.tensor,
    scores_stride: tl.tensor,
    candidates: tl.tensor,
    merged: tl.tensor,
    looked_up: tl.tensor,
    merged_costs: tl.tensor,
    merged_kept: tl.tensor,
    merged_expanded: tl.tensor,
    width: tl.tensor,  # of `merged_expanded`
    block: tl.constexpr,
) -> None:
    request, nodes = tl.program_id(0), tl.arange(0, block)
    is_node = nodes < count
    if request == 0:
        clear_tally(scorer)
    head = tl.load(tokens + request * tokens_stride + nodes, is_node, other=0)
    row, length = tl.load(rows + request), tl.load(roots + request) + 1
    numbers = tl.load(kept + request * kept_stride + nodes, is_node, other=0).to(tl.int32)
    sources = tl.load(expanded + request * expanded_stride + numbers // topk, is_node, other=-1)
    is_parent = (sources.to(tl.int32)[:, None] == numbers[None, :]) & is_node[None, :]
    parents = tl.max(tl.where(is_parent, nodes[None, :] + 1, 0), 1)
    ancestors = ancestors_of(parents, count, block)
    probabilities = _given_parents(scores + request * scores_stride, parents, is_node, block)
    candidates += request * 2 * FIELDS * block
    found, is_shared, costs, own_costs = offer(
        texts, scorer, row, length, head, ancestors, probabilities, count, candidates, block
    )

    # No two keys are equal, so the ranks are a stable sort's, and no two lanes store at one place.
    keys, own_keys = costs * 2 * block + nodes, own_costs * 2 * block + block + nodes
    ranks, own_ranks = _ranks(keys, keys, own_keys), _ranks(own_keys, keys, own_keys)
    new_parents = _last_before(ranks, unpacked(ancestors, block), ranks)
    own_parents = tl.maximum(
        _last_before(own_ranks, is_shared[None, :], ranks),
        _last_before(own_ranks, nodes[None, :] < nodes[:, None], own_ranks),
    )
    first = request * count
    merged_expanded += request * width
    outputs = (
        merged + first,
        looked_up + first,
        merged_costs + first,
        merged_kept + first,
        merged_expanded,
    )
    _place(outputs, count, ranks, head, new_parents, costs, False)
    _place(outputs, count, own_ranks, found, own_parents, own_costs, True)
    rest = tl.arange(0, block * block)
    tl.store(merged_expanded + rest, -1, (rest == 0) | (rest > count) & (rest < width))


@triton.jit(do_not_specialize=[*_BATCH, "counts", "learns"])
def note_accepted(
    texts: NgramTables,
    scorer: Scorer,
    rows: tl.tensor,
    roots: tl.tensor,
    tokens: tl.tensor,
    tokens_stride: tl.tensor,
    count: tl.tensor,
    counts: tl.tensor,  # how many of each request's `count` tokens were accepted
    candidates: tl.tensor,
    learns: tl.tensor,
    block: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    row, length = tl.load(rows + request), tl.load(roots + request) + 1
    tokens += request * tokens_stride
    accepted = tl.load(counts + request)
    append(texts, row, length, tokens, count, accepted, 2 * block)  # one token more than drafts
    if learns != 0:
        for half in range(2):
            tally(
                scorer, candidates + (2 * request + half) * FIELDS * block, tokens, accepted, block
            )


@triton.jit
def _given_parents(
    scores: tl.tensor, parents: tl.tensor, is_node: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """Each node's probability, from those of the paths. `parents` count the root as 0."""
    of_parents = tl.load(scores + parents - 1, is_node & (parents > 0), other=1)
    return tl.div_rn(tl.load(scores + tl.arange(0, block), is_node, other=0), of_parents)


@triton.jit
def _ranks(of: tl.tensor, keys: tl.tensor, own_keys: tl.tensor) -> tl.tensor:
    heads, owns = keys[None, :] < of[:, None], own_keys[None, :] < of[:, None]
    return tl.sum(heads.to(tl.int32) + owns.to(tl.int32), 1)


@triton.jit
def _last_before(ranks: tl.tensor, is_ancestor: tl.tensor, others: tl.tensor) -> tl.tensor:
    """Each node's parent in the merged tree. It comes first there, even if scores were NaN."""
    is_earlier = is_ancestor & (others[None, :] < ranks[:, None])
    return tl.max(tl.where(is_earlier, others[None, :] + 1, 0), 1)


@triton.jit
def _place(
    outputs: tl.tuple,
    count: tl.tensor,
    ranks: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    costs: tl.tensor,
    is_own: tl.constexpr,
) -> None:
    """Writes the nodes that made it, as `Beam.with_parents` numbers them."""
    merged, looked_up, merged_costs, kept, expanded = outputs
    is_kept = ranks < count
    tl.store(merged + ranks, tokens, is_kept)
    tl.store(looked_up + ranks, is_own, is_kept)
    tl.store(merged_costs + ranks, costs, is_kept)
    tl.store(kept + ranks, parents * count + ranks, is_kept)
    tl.store(expanded + 1 + ranks, parents * count + ranks, is_kept)
