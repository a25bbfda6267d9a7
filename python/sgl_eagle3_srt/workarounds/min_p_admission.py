"""Admits requests with min_p. SGLang 1.0.1 applies it in verification, but still refuses them."""

from collections.abc import Callable
from typing import Any

from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from sgl_eagle3_srt.base.scope import speculates
from sgl_eagle3_srt.compat.patching import patched


def admit(
    original: Callable[..., Any], scheduler: Any, recv_req: Any, *args: Any, **kwargs: Any
) -> Any:
    """As a plain server would. A sampling mask under speculation does lack min_p."""
    is_refused = recv_req.sampling_params.min_p > 0 and not recv_req.return_sampling_mask
    if not (is_refused and speculates()):
        return original(scheduler, recv_req, *args, **kwargs)
    with patched(scheduler, "spec_algorithm", SpeculativeAlgorithm.NONE):
        return original(scheduler, recv_req, *args, **kwargs)
