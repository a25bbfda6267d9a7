"""What a step drafted, beyond what SGLang's result says. It rides on that result.

Copies to the host are only queued. They have arrived once SGLang has waited for the result.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class DraftTrace:
    """Each is a tensor or an array in the order of the requests. A chain of the head's has none."""

    positions: Any = None  # of each node, the root first
    first_choices: Any = None  # the head's likeliest first token
    looked_up: Any = None  # of each node but the root
    paths: Any = None  # the accepted nodes, counted through the batch


def trace_of(result: Any) -> DraftTrace:
    trace: DraftTrace = vars(result).setdefault("_eagle3_trace", DraftTrace())
    return trace


def to_host(tensor: Tensor) -> Tensor:
    """A copy on a CPU too, where the next step may reuse the buffer."""
    return tensor.to("cpu", non_blocking=True, copy=True)
