"""Chooses, for each batch, the size of draft that has lately given the most tokens per second."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_MEMORY_STEPS = 64  # of one request; acceptance further back fades
_LEAST_WEIGHT = 4
_TRIAL_STEPS = 2
_TRIAL_SHARE = 0.005  # of the time, which trying one gear again may lose
_PATIENCE_STEPS = 16
_LEAST_LOSS = 0.1  # of a step: even a tie is not tried all the time


class Gear(NamedTuple):
    steps: int  # of the head
    nodes: int  # that the target verifies for each request, the root included


OFF = Gear(0, 1)


def gears_up_to(top: Gear, topk: int) -> list[Gear]:
    """Few, since each has graphs of its own. No two have the same steps."""
    chains, trees = [Gear(1, 2), Gear(2, 3), Gear(4, 5)], [Gear(1, 2), Gear(2, 4), Gear(3, 8)]
    lower = chains if topk == 1 else trees
    return [OFF, *(g for g in lower if g.steps < top.steps and g.nodes < top.nodes), top]


class Acceptance:
    """How often the likeliest node is accepted, the second likeliest, and so on.

    A smaller draft is the start of a larger one, so each step measures all lower gears too.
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
            # Nodes that were not drafted follow those that were, so a run of copying shifts up.
            falloff = max(0.0, rates[len(hits) - 1]) ** (1 / len(hits))
            for rank in range(len(hits), len(rates)):
                rates[rank] = min(rates[rank - 1], max(rates[rank], rates[rank - 1] * falloff))

    def tokens(self, gear: Gear) -> float:
        return 1 + sum(self._rates[: gear.nodes - 1])


@dataclass
class _Timing:
    samples: deque[float] = field(default_factory=lambda: deque(maxlen=_TRIAL_STEPS + 1))
    fresh: int = 0  # samples since `waited` began
    waited: float = 0.0  # seconds in other gears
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


class Governor:
    def __init__(self, gears: Sequence[Gear]) -> None:
        self.gears = gears
        self._acceptance = Acceptance(gears[-1].nodes - 1)
        self._timings: defaultdict[int, dict[Gear, _Timing]] = defaultdict(
            lambda: {gear: _Timing() for gear in gears}
        )
        self._held_back: tuple[Sequence[int], int] = ((), 0)

    def choose(self, requests: int) -> Gear:
        size = _size_class(requests)
        timings, tokens = self._timings[size], self._acceptance.tokens
        seconds = {OFF: timings[OFF].seconds}
        if not seconds[OFF]:
            return OFF
        best = OFF
        for below, gear in itertools.pairwise(self.gears):
            timed = timings[gear].seconds
            seconds[gear] = timed or max(
                seconds[below], seconds[OFF] * self._hoped_cost(gear, size)
            )
            if tokens(gear) / seconds[gear] > tokens(best) / seconds[best]:
                if not timed:
                    return gear
                best = gear
        # A gear that loses the lead may only have met a stall, so it is soon tried again.
        timings[best].patience = _PATIENCE_STEPS * seconds[best]
        return self._due_for_a_trial(timings, seconds, best) or best

    def observe(
        self, gear: Gear, requests: int, hits: Sequence[int], seconds: float | None
    ) -> None:
        """`hits` counts the requests that accepted each node. Not every step can be timed."""
        # One step late, so that no choice depends on the token that was just sampled.
        self._acceptance.observe(*self._held_back)
        self._held_back = hits, requests
        if seconds:
            for each, timing in self._timings[_size_class(requests)].items():
                if each == gear:
                    timing.add(seconds)
                else:
                    timing.waited += seconds

    def _hoped_cost(self, gear: Gear, size: int) -> float:
        """In steps without drafts, from the nearest size at which the gear was timed.

        That cost rises with the batch, and at best in proportion.
        """
        timed = [other for other, timings in self._timings.items() if timings[gear].seconds]
        if not timed:
            return 1
        nearest = min(timed, key=lambda other: abs(math.log(other / size)))
        there = self._timings[nearest]
        extra = there[gear].seconds / (there[OFF].seconds or math.inf) - 1
        return 1 + extra * min(1, size / nearest)

    def _due_for_a_trial(
        self, timings: Mapping[Gear, _Timing], seconds: Mapping[Gear, float], best: Gear
    ) -> Gear | None:
        tokens, place = self._acceptance.tokens, self.gears.index(best)
        speed = tokens(best) / seconds[best]
        for index, gear in enumerate(self.gears):
            wait = timings[gear].patience
            is_hopeful = index > place and tokens(gear) / seconds[self.gears[index - 1]] > speed
            if is_hopeful or abs(index - place) <= 1:
                loss = max(_LEAST_LOSS * seconds[gear], seconds[gear] - tokens(gear) / speed)
                wait = min(wait, _TRIAL_STEPS * loss / _TRIAL_SHARE)
            if timings[gear].waited > wait:
                return gear
        return None


def _size_class(requests: int) -> int:
    """Rounds up to 1, 2, ... 8, 10, 12, 14, 16, 20, and so on."""
    unit = 1 << max(0, requests.bit_length() - 3)
    return -(-requests // unit) * unit
