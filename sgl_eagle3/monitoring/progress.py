"""How far a head has come, and what more traffic is likely to bring."""

import math
import statistics
from typing import Any

from sgl_eagle3.checkpoint.dialects import is_blank

# Accept length grows about linearly with the logarithm of the data. A doubling has added 0.045 to
# the rate of the first choice, and so about this much to a chain of three.
_USUAL_GAIN, _MOST_GAIN = 0.15, 0.4
# Runs are judged on different requests, so those of nearly one size say little about the slope.
_USUAL_WEIGHT = 0.1
_LATEST_RUNS = 8
_LONGEST = 4  # a chain of three, and the target's own token
_MOST_REQUESTS = 2**53


def progress_of(provenance: dict[str, Any] | None) -> dict[str, Any] | None:
    """None for a head that neither `init` nor `learn` has written."""
    if is_blank(provenance):
        return {"blank": True, "requests": 0, "accept_length": None, "estimate": None}
    history = (provenance or {}).get("history")
    points = list(filter(None, map(_point, history))) if isinstance(history, list) else []
    if not points:
        return None
    requests, length = points[-1]
    hoped = min(length + _gain_per_doubling(points[-_LATEST_RUNS:]), _LONGEST)
    estimate = {"requests": 2 * requests, "accept_length": round(hoped, 2)}
    return {"blank": False, "requests": requests, "accept_length": length, "estimate": estimate}


def _point(run: object) -> tuple[int, float] | None:
    """A head's config may hold anything."""
    match run:
        case {"requests": int(requests), "accept_length": int(length) | float(length)} if (
            0 < requests < _MOST_REQUESTS and 1 <= length <= _LONGEST
        ):
            return requests, length
    return None


def _gain_per_doubling(points: list[tuple[int, float]]) -> float:
    """The least-squares slope, drawn towards the usual one."""
    middle = statistics.fmean(math.log2(requests) for requests, _ in points)
    centred = [(math.log2(requests) - middle, length) for requests, length in points]
    rise = sum(x * length for x, length in centred) + _USUAL_WEIGHT * _USUAL_GAIN
    spread = sum(x * x for x, _ in centred) + _USUAL_WEIGHT
    return min(max(rise / spread, 0), _MOST_GAIN)
