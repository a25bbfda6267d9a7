"""Notices a head that is never right. Lookup and the governor would hide it."""

from torch import Tensor

from sgl_eagle3.check import Finding

_STEPS = 64
_LEAST_SHARE = 0.03  # a head with taps one layer off still reaches a tenth


class AcceptanceMonitor:
    """Judges the head's first choices once, and from then on costs nothing."""

    def __init__(self) -> None:
        self._steps = self._guesses = 0
        self._right: Tensor | int = 0

    @property
    def is_watching(self) -> bool:
        return self._steps < _STEPS

    def observe(self, guesses: Tensor, tokens: Tensor) -> Finding | None:
        self._steps += 1
        self._guesses += len(guesses)
        self._right = self._right + (guesses == tokens).sum()
        if self.is_watching or (right := int(self._right)) >= _LEAST_SHARE * self._guesses:
            return None
        return Finding(
            "nothing-accepted",
            "warning",
            f"the head accepts next to nothing\nits first choice was right {right} times "
            f"in {self._guesses}",
            "run `sgl-eagle3 probe TARGET HEAD`, which finds settings that the config got wrong",
        )
