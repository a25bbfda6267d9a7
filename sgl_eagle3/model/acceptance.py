"""What a server would accept: it drafts only where its last round has ended."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sgl_eagle3.model.drafter import Drafter
from sgl_eagle3.samples import Sample, passes


@dataclass(frozen=True)
class Round:
    context: int  # tokens before the first draft
    accepted: int
    left: int  # tokens that the answer still had to go

    @property
    def gained(self) -> int:
        return min(self.accepted + 1, self.left)


def rounds(drafter: Drafter, samples: Sequence[Sample], steps: int) -> list[list[Round]]:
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


def accept_length(rounds: Sequence[Round]) -> float:
    return sum(each.gained for each in rounds) / len(rounds)


def by_position(rounds: Sequence[Round], steps: int) -> list[float]:
    """The share of drafts accepted at each position, given that those before it were."""
    reached = [[r for r in rounds if r.accepted >= at and r.left > at] for at in range(steps)]
    return [
        sum(r.accepted > at for r in some) / max(1, len(some)) for at, some in enumerate(reached)
    ]
