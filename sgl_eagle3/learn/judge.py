"""Compares two heads on the same texts, with an interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sgl_eagle3.model.acceptance import Round

LEAST_GAIN = 0.01
_RESAMPLES = 2000
_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Comparison:
    """Of accept lengths. The gain is relative, and the true one is likely in `interval`."""

    texts: int
    old: float
    new: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, old: Sequence[Sequence[Round]], new: Sequence[Sequence[Round]]) -> "Comparison":
        """From each text's rounds. Both heads cover the same tokens, in more rounds or in fewer."""
        tokens = sum(each.gained for text in old for each in text)
        before, after = (np.array([len(text) for text in head]) for head in (old, new))
        # Whole texts are drawn, since the tokens of one are alike.
        draws = np.random.default_rng(0).integers(len(old), size=(_RESAMPLES, len(old)))
        gains = before[draws].sum(1) / after[draws].sum(1) - 1
        low, high = np.quantile(gains, [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2]).tolist()
        return cls(len(old), tokens / int(before.sum()), tokens / int(after.sum()), (low, high))

    @property
    def gain(self) -> float:
        return self.new / self.old - 1

    @property
    def is_a_clear_gain(self) -> bool:
        return self.interval[0] > LEAST_GAIN

    @property
    def more_data_needed(self) -> float | None:
        """As a multiple of what there was, for this gain to be clear. None if there is no gain."""
        if self.gain <= LEAST_GAIN:
            return None
        return max(0, math.pow((self.gain - self.interval[0]) / (self.gain - LEAST_GAIN), 2) - 1)

    def to_json(self) -> dict[str, Any]:
        figures = {"old": self.old, "new": self.new, "gain": self.gain}
        rounded = {name: round(value, 4) for name, value in figures.items()}
        return {"texts": self.texts, **rounded, "interval": [round(x, 4) for x in self.interval]}

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"accept length {self.old:.2f} -> {self.new:.2f}, {self.gain:+.1%} "
            f"({low:+.1%} to {high:+.1%} at {_CONFIDENCE:.0%}, on {self.texts} texts)"
        )
