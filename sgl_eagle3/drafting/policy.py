"""Chooses, for each batch, the size of draft that has lately given the most tokens per second."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_MEMORY_STEPS = 64  # of one request; acceptance further back fades
_LEAST_WEIGHT = 4
_TRIAL_STEPS = 2
_TRIAL_SHARE = 0.005  # of the time, which trying one size again may lose
_PATIENCE_STEPS = 16
_SPEEDUP_STEPS = 256
_LEAST_LOSS = 0.1  # of a step: even a tie is not tried all the time
# Of a step with drafts. Its time hides the head's prefill, and the tokens past a request's end.
_HIDDEN_COST = 0.04


class DraftSize(NamedTuple):
    steps: int  # of the head
    nodes: int  # that the target verifies for each request, the root included


ZERO_STEPS = DraftSize(0, 1)
_CHAINS = (DraftSize(1, 2), DraftSize(2, 3), DraftSize(4, 5))
_TREES = (DraftSize(1, 2), DraftSize(2, 4), DraftSize(3, 8))
MOST_SMALLER_SIZES = 1 + len(_TREES)


def sizes_up_to(top: DraftSize, topk: int) -> list[DraftSize]:
    """Few, since each has graphs of its own. No two have the same steps."""
    usual = _CHAINS if topk == 1 else _TREES
    return [ZERO_STEPS, *(s for s in usual if s.steps < top.steps and s.nodes < top.nodes), top]


class Acceptance:
    """How often the likeliest node is accepted, the second likeliest, and so on.

    A smaller draft is the start of a larger one, so each step measures all lower sizes too.
    """

    def __init__(self, drafts: int) -> None:
        self._rates = [0.5 / (1 + rank) for rank in range(drafts)]
        self._weights = [_MEMORY_STEPS / 2] * drafts

    def observe(self, hits: Sequence[int], requests: int) -> None:
        fading = (1 - 1 / _MEMORY_STEPS) ** requests
        self._weights = [max(_LEAST_WEIGHT, weight * fading) for weight in self._weights]
        rates = self._rates
        for rank, count in enumerate(hits):
            self._weights[rank] += requests
            rates[rank] += (count - requests * rates[rank]) / self._weights[rank]
        if hits:
            # Nodes that were not drafted follow those that were, so a run of copying switches up.
            falloff = max(0.0, rates[len(hits) - 1]) ** (1 / len(hits))
            for rank in range(len(hits), len(rates)):
                rates[rank] = min(rates[rank - 1], max(rates[rank], rates[rank - 1] * falloff))

    def tokens(self, size: DraftSize) -> float:
        return 1 + sum(self._rates[: size.nodes - 1])


@dataclass
class _Timing:
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=_TRIAL_STEPS + 1))
    fresh: int = 0  # samples since `waited` began
    waited: float = 0.0  # seconds in other sizes
    patience: float = math.inf

    @property
    def seconds(self) -> float:
        """Zero until there has been a whole trial. Noise only ever adds time."""
        return min(self.samples) if len(self.samples) >= _TRIAL_STEPS else 0

    def add(self, seconds: float) -> None:
        self.samples.append(seconds)
        self.fresh += 1
        if self.fresh == _TRIAL_STEPS:
            self.fresh, self.waited, self.patience = 0, 0.0, 4 * self.patience


class AdaptivePolicy:
    def __init__(self, sizes: Sequence[DraftSize]) -> None:
        self.sizes = sizes
        self._acceptance = Acceptance(sizes[-1].nodes - 1)
        self._timings: defaultdict[int, dict[DraftSize, _Timing]] = defaultdict(
            lambda: {size: _Timing() for size in sizes}
        )
        self._held_back: tuple[Sequence[int], int] = ((), 0)
        self._spent = self._without_drafts = 0.0  # seconds for the recent tokens, fading
        self.must_draft = False

    @property
    def speedup(self) -> float | None:
        """Of the recent steps, over steps without drafts at the same batch sizes."""
        return self._without_drafts / self._spent if self._spent else None

    def choose(self, requests: int) -> DraftSize:
        fastest = self._fastest(requests)
        return max(fastest, self.sizes[1]) if self.must_draft else fastest

    def _fastest(self, requests: int) -> DraftSize:
        batch = _batch_class(requests)
        timings, tokens = self._timings[batch], self._acceptance.tokens
        seconds = {ZERO_STEPS: timings[ZERO_STEPS].seconds}
        if not seconds[ZERO_STEPS]:
            return ZERO_STEPS
        best = ZERO_STEPS
        for size in self.sizes[1:]:
            timed = timings[size].seconds * (1 + _HIDDEN_COST)
            seconds[size] = timed or max(
                _extrapolated(size, seconds), seconds[ZERO_STEPS] * self._hoped_cost(size, batch)
            )
            if tokens(size) / seconds[size] > tokens(best) / seconds[best]:
                if not timed:
                    return size
                best = size
        # A size that loses the lead may only have met a stall, so it is soon tried again.
        timings[best].patience = _PATIENCE_STEPS * seconds[best]
        for size, timing in timings.items():
            if timing.patience == math.inf and _met_a_stall(size, timings):
                timing.patience = timings[best].patience
        return self._due_for_a_trial(timings, seconds, best) or best

    def observe(
        self, size: DraftSize, requests: int, hits: Sequence[int], seconds: float | None
    ) -> None:
        """`hits` counts the requests that accepted each node. Not every step can be timed."""
        # One step late, so that no choice depends on the token that was just sampled.
        self._acceptance.observe(*self._held_back)
        self._held_back = hits, requests
        timings = self._timings[_batch_class(requests)]
        if seconds:
            for each, timing in timings.items():
                if each == size:
                    timing.add(seconds)
                else:
                    timing.waited += seconds
        spent, plain = timings[size].seconds, timings[ZERO_STEPS].seconds
        if spent and plain:
            kept, tokens = 1 - 1 / _SPEEDUP_STEPS, 1 + sum(hits) / requests
            self._spent = kept * self._spent + spent
            self._without_drafts = kept * self._without_drafts + tokens * min(plain, spent)

    def _hoped_cost(self, size: DraftSize, batch: int) -> float:
        """In steps without drafts, from the nearest batch size at which the draft size was timed.

        That cost rises with the batch, and at best in proportion.
        """
        timed = [
            other
            for other, timings in self._timings.items()
            if timings[size].seconds and not _met_a_stall(size, timings)
        ]
        if not timed:
            return 1
        nearest = min(timed, key=lambda other: abs(math.log(other / batch)))
        there = self._timings[nearest]
        extra = there[size].seconds / (there[ZERO_STEPS].seconds or math.inf) - 1
        return 1 + extra * min(1, batch / nearest)

    def _due_for_a_trial(
        self,
        timings: Mapping[DraftSize, _Timing],
        seconds: Mapping[DraftSize, float],
        best: DraftSize,
    ) -> DraftSize | None:
        tokens, place = self._acceptance.tokens, self.sizes.index(best)
        speed = tokens(best) / seconds[best]
        for index, size in enumerate(self.sizes):
            wait = timings[size].patience
            is_hopeful = index > place and tokens(size) / seconds[self.sizes[index - 1]] > speed
            if is_hopeful or abs(index - place) <= 1:
                loss = max(_LEAST_LOSS * seconds[size], seconds[size] - tokens(size) / speed)
                wait = min(wait, _TRIAL_STEPS * loss / _TRIAL_SHARE)
            if timings[size].waited > wait:
                return size
        return None


def _extrapolated(size: DraftSize, smaller: Mapping[DraftSize, float]) -> float:
    """If further nodes cost half of what the last ones did, whose price included a head's step."""
    *others, below = smaller
    if not others:
        return smaller[below]
    for_each = max(0, smaller[below] - smaller[others[-1]]) / (below.nodes - others[-1].nodes)
    return smaller[below] + for_each * (size.nodes - below.nodes) / 2


def _met_a_stall(size: DraftSize, timings: Mapping[DraftSize, _Timing]) -> bool:
    """A node or a step of the head costs something, but less than a whole step without drafts."""
    if size == ZERO_STEPS:
        return any(0 < other.seconds < timings[size].seconds for other in timings.values())
    return timings[size].seconds > (size.nodes + size.steps) * timings[ZERO_STEPS].seconds


def _batch_class(requests: int) -> int:
    """Rounds up to 1, 2, ... 8, 10, 12, 14, 16, 20, and so on."""
    unit = 1 << max(0, requests.bit_length() - 3)
    return -(-requests // unit) * unit
