"""Applies top_k and top_p to the same distribution, as the plain sampler does.

SGLang 0.5.23 verifies with top_k first and renormalises, so top_p then cuts too much. Ranks survive
renormalising, so the same two kernels in the other order are exact.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.speculative import eagle_utils
from torch import Tensor

from sgl_eagle3_srt.base.scope import speculates
from sgl_eagle3_srt.compat.patching import patched


def top_p_first(
    original: Callable[..., Any], trees: Any, batch: Any, *args: Any, **kwargs: Any
) -> Any:
    info = batch.sampling_info
    has_both = info is not None and info.need_top_k_sampling and info.need_top_p_sampling
    if not (has_both and speculates()):
        return original(trees, batch, *args, **kwargs)
    keep_top_k, keep_top_p = eagle_utils.top_k_renorm_prob, eagle_utils.top_p_renorm_prob
    postponed: list[Tensor] = []

    def postpone(probs: Tensor, top_ks: Tensor) -> Tensor:
        postponed.append(top_ks)
        return probs

    def keep_both(probs: Tensor, top_ps: Tensor) -> Any:
        return keep_top_k(keep_top_p(probs, top_ps), postponed.pop())

    with (
        patched(eagle_utils, "top_k_renorm_prob", postpone),
        patched(eagle_utils, "top_p_renorm_prob", keep_both),
    ):
        return original(trees, batch, *args, **kwargs)
