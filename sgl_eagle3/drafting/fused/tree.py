"""One request's tree, with a lane for each node and a bit for each of its ancestors."""

import triton
import triton.language as tl

MOST_NODES = 64  # the bits of a word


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
