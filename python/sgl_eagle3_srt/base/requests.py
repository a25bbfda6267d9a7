"""Tells users' requests from the server's own, and those that take drafts from the others."""

import functools
import uuid
from typing import Any

from sglang.srt.runtime_context import get_exec, get_spec

from sgl_eagle3_srt.compat import versions

_OURS = "sgl-eagle3-"


def new_request_id() -> str:
    return f"{_OURS}{uuid.uuid4().hex}"


def is_a_users(request: Any) -> bool:
    return not request.rid.startswith((_OURS, "HEALTH_CHECK"))


def wants_drafts(request: Any) -> bool:
    given = request.sampling_params.custom_params
    declines = isinstance(given, dict) and given.get("eagle3_drafts") is False
    return not (declines or needs_plain_sampler(request))


def needs_plain_sampler(request: Any) -> bool:
    """Whether SGLang's verification would answer it wrongly, so that it takes no drafts."""
    return bool(
        (request.custom_logit_processor and versions.HAS_OLD_SAMPLER)
        or (request.grammar is not None and not grammars_roll_back())
        or (request.sampling_params.top_k > 1 and _verifies_greedily())
    )


def grammars_roll_back() -> bool:
    """Verification tries each draft on the request's grammar, and then takes it back."""
    return bool(get_exec().kernel.grammar_backend != "outlines")


@functools.cache
def _verifies_greedily() -> bool:
    """Whatever the temperature: ROCm without rejection sampling, XPUs and SGLang's CPU engine."""
    from sglang.srt.speculative import eagle_utils  # only a scheduler needs its kernels

    return bool(
        eagle_utils._verify_uses_greedy(
            is_all_greedy=False,
            is_cpu=eagle_utils._is_cpu,
            is_hip=eagle_utils._is_hip,
            is_xpu=eagle_utils._is_xpu,
            use_rejection_sampling=get_spec().speculative_use_rejection_sampling,
        )
    )


def is_running(request: Any) -> bool:
    """The overlap scheduler takes one step more for a request that has ended."""
    return not (request.is_retracted or request.finished())
