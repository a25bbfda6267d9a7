"""Times decode steps on the host, from one step's results to the next's."""

from collections import deque
from dataclasses import dataclass

from sgl_eagle3.drafting.policy import DraftSize


@dataclass
class _Step:
    size: DraftSize
    is_typical: bool


class StepTimer:
    """The overlap scheduler launches a step before it waits for the last one's results.

    A step's interval then holds its successor's launch, so it counts only if the two are alike.
    """

    def __init__(self) -> None:
        self._in_flight: deque[_Step] = deque()
        self._follows_decode = False
        self._last_end = 0.0

    def prefill_launched(self) -> None:
        self._follows_decode = False
        for step in self._in_flight:
            step.is_typical = False

    def decode_launched(self, size: DraftSize, has_extra_work: bool = False) -> None:
        for step in self._in_flight:
            step.is_typical &= step.size == size and not has_extra_work
        self._in_flight.append(_Step(size, self._follows_decode and not has_extra_work))
        self._follows_decode = True

    def decode_ended(self, now: float) -> tuple[DraftSize, float | None]:
        """The oldest step's size, and its seconds if they are that size's own."""
        step, seconds, self._last_end = self._in_flight.popleft(), now - self._last_end, now
        return step.size, seconds if step.is_typical else None
