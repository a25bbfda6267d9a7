"""One request's search of its text, and the addition of new tokens to it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from sgl_eagle3.drafting import ngram

_GRAMS = tl.constexpr(len(ngram.GRAMS))
_LONGEST_GRAM = tl.constexpr(max(ngram.GRAMS))
_LONGEST_MATCH = tl.constexpr(ngram.LONGEST_MATCH)
_MATCH_BLOCK = tl.constexpr(triton.next_power_of_2(ngram.LONGEST_MATCH))


class NgramTables(NamedTuple):
    """Of an `NgramProposer`."""

    text: Any
    after: Any
    factors: Any
    capacity: Any
    slots: Any


@triton.jit
def longest_match(
    texts: NgramTables, row: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The position after the match, and its length. Of equal ones, the shortest gram's wins."""
    grams = tl.arange(0, _GRAMS)
    in_gram = tl.arange(0, _LONGEST_GRAM)[None, :]
    last = tl.load(_ring(texts, row, length - 1 - in_gram))
    starts = tl.load(_slots(texts, row, last, grams[:, None]))

    back = tl.arange(0, _MATCH_BLOCK)[None, :]
    earlier = tl.load(_ring(texts, row, starts[:, None] - 1 - back))
    differs = earlier != tl.load(_ring(texts, row, length - 1 - back))
    matches = tl.min(tl.where(differs & (back < _LONGEST_MATCH), back, _LONGEST_MATCH), 1)
    matched = tl.max(matches, 0)
    best = tl.min(tl.where(matches == matched, grams, _GRAMS), 0)
    return tl.sum(tl.where(grams == best, starts, 0), 0), matched


@triton.jit
def continuation(
    texts: NgramTables, row: tl.tensor, length: tl.tensor, start: tl.tensor, depths: tl.tensor
) -> tl.tensor:
    period = tl.maximum(length - start, 1).to(tl.int32)
    return tl.maximum(tl.load(_ring(texts, row, start + depths % period)), 0).to(tl.int64)


@triton.jit
def append(
    texts: NgramTables,
    row: tl.tensor,
    length: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    block: tl.constexpr,
) -> None:
    steps = tl.arange(0, block)
    is_new = steps < count
    # A lane may not see what another stores, so new tokens are never read back from the ring.
    earlier = steps[:, None] - 1 - tl.arange(0, _LONGEST_GRAM)[None, :]
    old = tl.load(_ring(texts, row, length + earlier), earlier < 0, other=0)
    new = tl.load(tokens + earlier, (earlier >= 0) & is_new[:, None], other=0)
    positions = length + steps
    for gram in range(_GRAMS):
        slots = _slots(texts, row, old + new, gram)
        tl.atomic_max(slots, positions.to(tl.int32), is_new, sem="relaxed")  # the latest wins
    tl.store(_ring(texts, row, positions), tl.load(tokens + steps, steps < width), steps < width)


@triton.jit
def _ring(texts: NgramTables, row: tl.tensor, positions: tl.tensor) -> tl.tensor:
    return texts.text + row * texts.capacity + (positions & texts.capacity - 1)


@triton.jit
def _slots(texts: NgramTables, row: tl.tensor, before: tl.tensor, grams: tl.tensor) -> tl.tensor:
    factors = tl.load(texts.factors + grams * _LONGEST_GRAM + tl.arange(0, _LONGEST_GRAM)[None, :])
    hashes = tl.sum((before + 2).to(tl.int64) * factors, 1)
    return texts.after + row * texts.slots + (hashes >> 20 & texts.slots - 1)
