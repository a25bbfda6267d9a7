"""Applies min_p in verification, where SGLang 0.5.23 ignores it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.speculative import eagle_utils
from torch import Tensor

from sgl_eagle3_srt.base.scope import speculates
from sgl_eagle3_srt.compat.patching import patched

_SAMPLERS = ("tree_speculative_sampling_target_only", "chain_speculative_sampling_triton")


def verify(original: Callable[..., Any], trees: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    """Only on a CPU, since it adds operators to the step."""
    info = batch.sampling_info
    is_wanted = info is not None and info.need_min_p_sampling and info.min_ps.is_cpu
    with contextlib.ExitStack() as patches:
        for name in _SAMPLERS if is_wanted and speculates() else ():
            sample = functools.partial(_above_min_p, getattr(eagle_utils, name), info.min_ps)
            patches.enter_context(patched(eagle_utils, name, sample))
        return original(trees, batch, *args, **kwargs)


def _above_min_p(
    sample: Callable[..., None], min_ps: Tensor, *, target_probs: Tensor, **arguments: Any
) -> None:
    floor = target_probs.amax(-1, keepdim=True) * min_ps[:, None, None]
    kept = target_probs * (target_probs >= floor)
    sample(target_probs=kept / kept.sum(-1, keepdim=True), **arguments)
