"""How far a figure that was pooled over samples can be trusted."""

from collections.abc import Callable

import numpy as np

Interval = tuple[float, float]

CONFIDENCE = 0.95
_RESAMPLES = 2000


def bootstrap(samples: np.ndarray, figure: Callable[..., np.ndarray]) -> Interval:
    """`samples` is [independent sample, count], and `figure` takes the sum of each count."""
    draws = np.random.default_rng(0).integers(len(samples), size=(_RESAMPLES, len(samples)))
    figures = figure(*samples[draws].sum(1).T)
    low, high = np.quantile(figures, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return low, high
