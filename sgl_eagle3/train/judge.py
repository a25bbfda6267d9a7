"""Accept lengths with an interval: of one head, and of two on the same texts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sgl_eagle3.model.acceptance import Round

LEAST_GAIN = 0.01
FEWEST_TEXTS = 10  # resampling fewer gives too narrow an interval
CONFIDENCE = 0.95
_RESAMPLES = 2000


def accept_interval(texts: Sequence[Sequence[Round]]) -> tuple[float, float]:
    tokens = [sum(each.gained for each in text) for text in texts]
    return _ratio_interval(tokens, list(map(len, texts)))


def _ratio_interval(above: list[int], below: list[int]) -> tuple[float, float]:
    """Of two sums over texts. Whole texts are drawn, since the tokens of one are alike."""
    draws = np.random.default_rng(0).integers(len(above), size=(_RESAMPLES, len(above)))
    ratios = np.array(above)[draws].sum(1) / np.array(below)[draws].sum(1)
    low, high = np.quantile(ratios, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return low, high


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
        before, after = (list(map(len, head)) for head in (old, new))
        low, high = _ratio_interval(before, after)
        return cls(len(old), tokens / sum(before), tokens / sum(after), (low - 1, high - 1))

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
        return {"texts": self.texts, **rounded, "interval": [round(x, 4) for x in self.interval]}

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"accept length {self.old:.2f} -> {self.new:.2f}, {self.gain:+.1%} "
            f"({low:+.1%} to {high:+.1%} at {CONFIDENCE:.0%}, on {self.texts} texts)"
        )
