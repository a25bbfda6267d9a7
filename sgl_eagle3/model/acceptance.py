"""What a server would accept, with an interval: of one head, and of two on the same texts."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from sgl_eagle3.intervals import CONFIDENCE, Interval, bootstrap
from sgl_eagle3.model.drafter import Drafter
from sgl_eagle3.samples import Sample, passes

LEAST_GAIN = 0.01
FEWEST_CHATS = 10  # resampling fewer gives too narrow an interval


@dataclass(frozen=True)
class Round:
    """A server drafts only where its last round has ended."""

    context: int  # tokens before the first draft
    accepted: int
    left: int  # tokens that the answer still had to go

    @property
    def gained(self) -> int:
        return min(self.accepted + 1, self.left)


Rounds = Sequence[Sequence[Round]]  # of each text


def rounds(drafter: Drafter, samples: Iterable[Sample], steps: int) -> Rounds:
    """Each sample's rounds, for chains of `steps` drafts. The answers must be the target's own."""
    return [
        list(walk(counts, sample.prompt_length + 1))
        for some in passes(samples)
        for sample, counts in zip(some, drafter.accepted(some, steps), strict=True)
    ]


def walk(counts: Sequence[int], context: int) -> Iterator[Round]:
    at = 0
    while at < len(counts):
        yield Round(context + at, counts[at], len(counts) - at)
        at += counts[at] + 1


def accept_length(texts: Rounds) -> float:
    """An answer's tokens after its first, for each round. `bench` and `status` count the same."""
    return sum(each.gained for each in chain(*texts)) / sum(map(len, texts))


def by_position(texts: Rounds, steps: int) -> list[float]:
    """The share of drafts accepted at each position, given that those before it were."""
    rounds = list(chain(*texts))
    reached = [[r for r in rounds if r.accepted >= at and r.left > at] for at in range(steps)]
    return [
        sum(r.accepted > at for r in some) / max(1, len(some)) for at, some in enumerate(reached)
    ]


def accept_interval(texts: Rounds, chats: Sequence[Hashable]) -> Interval:
    tokens = [sum(each.gained for each in text) for text in texts]
    return _ratio_interval(tokens, list(map(len, texts)), chats)


def _ratio_interval(above: list[int], below: list[int], chats: Sequence[Hashable]) -> Interval:
    """Of two sums over texts. Whole chats are drawn, since the tokens of one are alike."""
    sums = {chat: np.zeros(2) for chat in chats}
    for chat, *counts in zip(chats, above, below, strict=True):
        sums[chat] += counts
    return bootstrap(np.array(list(sums.values())), np.divide)


def counted(texts: int, chats: int) -> str:
    return f"{texts} held-out texts" + f" of {chats} chats" * (chats < texts)


@dataclass(frozen=True)
class Comparison:
    """Of accept lengths. The gain is relative, and the true one is likely in `interval`."""

    texts: int
    chats: int
    old: float
    new: float
    interval: Interval

    @classmethod
    def of(cls, old: Rounds, new: Rounds, chats: Sequence[Hashable]) -> "Comparison":
        """Both heads cover the same tokens, in more rounds or in fewer."""
        low, high = _ratio_interval(list(map(len, old)), list(map(len, new)), chats)
        before, after = accept_length(old), accept_length(new)
        return cls(len(old), len(set(chats)), before, after, (low - 1, high - 1))

    @property
    def gain(self) -> float:
        return self.new / self.old - 1

    @property
    def is_a_clear_gain(self) -> bool:
        return self.interval[0] > LEAST_GAIN

    @property
    def is_a_clear_loss(self) -> bool:
        return self.interval[1] < -LEAST_GAIN

    @property
    def more_data_needed(self) -> float | None:
        """As a multiple of what there was, for this gain to be clear. None if there is no gain."""
        if self.gain <= LEAST_GAIN:
            return None
        return max(0, math.pow((self.gain - self.interval[0]) / (self.gain - LEAST_GAIN), 2) - 1)

    def to_json(self) -> dict[str, Any]:
        figures = {"old": self.old, "new": self.new, "gain": self.gain}
        rounded = {name: round(value, 4) for name, value in figures.items()}
        interval = [round(end, 4) for end in self.interval]
        return {"texts": self.texts, "chats": self.chats, **rounded, "interval": interval}

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"accept length {self.old:.2f} -> {self.new:.2f}, {self.gain:+.1%} "
            f"({low:+.1%} to {high:+.1%} at {CONFIDENCE:.0%}, on {counted(self.texts, self.chats)})"
        )
