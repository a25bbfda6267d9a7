"""What a step drafted, beyond what SGLang's result says. It rides on that result.

It goes to the host with the result, on SGLang's copy stream, and has arrived when the result has.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sglang.srt.managers import utils
from torch import Tensor

from sgl_eagle3_srt.compat.hooks import Around
from sgl_eagle3_srt.compat.protocols import StepResult

_ATTRIBUTE = "_eagle3_trace"


@dataclass
class DraftTrace:
    """Tensors or arrays in the order of the requests. None lies in a graph's own memory."""

    positions: Any = None  # of each node of a tree, the root first
    first_choices: Any = None  # the head's likeliest first token
    looked_up: Any = None  # of each node but the root
    chances: Any = None  # that each of those is accepted
    paths: Any = None  # the accepted nodes, counted through the batch
    verify_lens: Any = None  # how many of its nodes counted, if not all


def trace_of(result: StepResult) -> DraftTrace:
    trace: DraftTrace = vars(result).setdefault(_ATTRIBUTE, DraftTrace())
    return trace


@Around("srt.managers.utils.GenerationBatchResult.copy_to_cpu")
def copy_to_host(
    original: Callable[..., None], result: StepResult, *args: Any, **kwargs: Any
) -> None:
    if trace := vars(result).get(_ATTRIBUTE):
        for name, value in vars(trace).items():
            if isinstance(value, Tensor):
                setattr(trace, name, utils._async_d2h(value))
    original(result, *args, **kwargs)
