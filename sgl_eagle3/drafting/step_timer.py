"""Times decode steps on the host, from one step's results to the next's."""

from collections import deque
from dataclasses import dataclass

from sgl_eagle3.drafting.sizes import Choice, DraftSize


@dataclass
class _Step:
    choice: Choice
    is_typical: bool


class StepTimer:
    """The overlap scheduler launches a step before it waits for the last one's results.

    A step's interval then holds its successor's launch, so it counts only if the two are alike.
    """

    def __init__(self) -> None:
        self._in_flight: deque[_Step] = deque()
        self._last_size: DraftSize | None = None  # None after a prefill
        self._last_end = 0.0

    def prefill_launched(self) -> None:
        self._last_size = None
        for step in self._in_flight:
            step.is_typical = False

    def decode_launched(self, choice: Choice, has_extra_work: bool = False) -> None:
        for step in self._in_flight:
            step.is_typical &= step.choice == choice and not has_extra_work
        # The first step in a size also pays for the switch.
        self._in_flight.append(_Step(choice, choice.size == self._last_size and not has_extra_work))
        self._last_size = choice.size

    def decode_ended(self, now: float) -> tuple[Choice, float | None]:
        """The oldest step's choice, and its seconds if they are that choice's own."""
        step, seconds, self._last_end = self._in_flight.popleft(), now - self._last_end, now
        return step.choice, seconds if step.is_typical else None
