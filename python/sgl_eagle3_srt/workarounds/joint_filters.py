"""Applies top_k, top_p and min_p to the same distribution, as the plain sampler does.

SGLang 0.5.23 verifies with top_k first and renormalises, so top_p then cuts too much, and it
ignores min_p. Ranks and ratios survive renormalising, so all three are exact if top_p comes first.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.speculative import eagle_utils
from torch import Tensor

from sgl_eagle3_srt.base.scope import speculates
from sgl_eagle3_srt.compat.patching import patched


def filter_jointly(
    original: Callable[..., Any], trees: Any, batch: Any, *args: Any, **kwargs: Any
) -> Any:
    info = batch.sampling_info
    is_wrong = info is not None and (
        info.need_min_p_sampling or (info.need_top_k_sampling and info.need_top_p_sampling)
    )
    if not (is_wrong and speculates()):
        return original(trees, batch, *args, **kwargs)
    softmax, has_top_p = eagle_utils.sampling_softmax, info.need_top_p_sampling
    nodes = trees.draft_token_num

    def all_but_top_k(*args: Any, **kwargs: Any) -> Tensor:
        probs: Tensor = softmax(*args, **kwargs)
        if has_top_p:
            probs = eagle_utils.top_p_renorm_prob(probs, info.top_ps.repeat_interleave(nodes))
        if info.need_min_p_sampling:
            floor = probs.amax(1) * info.min_ps.repeat_interleave(nodes)
            probs = probs * (probs >= floor[:, None])
            probs /= probs.sum(1, keepdim=True)
        return probs

    with (
        patched(eagle_utils, "sampling_softmax", all_but_top_k),
        patched(info, "need_top_p_sampling", False),
    ):
        return original(trees, batch, *args, **kwargs)
