"""Which launches are ours, which requests are users', and which of them take drafts."""

import functools
import uuid

from sglang.srt.runtime_context import get_exec, get_server_args, get_spec

from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.protocols import Request

_OURS = "sgl-eagle3-"


def speculates() -> bool:
    """Whether this launch is ours, and has not gone plain as far as this process knows."""
    status = status_of(get_server_args())
    return status is not None and not status.plain


def new_request_id() -> str:
    return f"{_OURS}{uuid.uuid4().hex}"


def is_a_users(request: Request) -> bool:
    return not request.rid.startswith((_OURS, "HEALTH_CHECK"))


def wants_drafts(request: Request) -> bool:
    given = request.sampling_params.custom_params
    declines = isinstance(given, dict) and given.get("eagle3_drafts") is False
    return not (declines or needs_plain_sampler(request))


def needs_plain_sampler(request: Request) -> bool:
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


def is_running(request: Request) -> bool:
    """The overlap scheduler takes one step more for a request that has ended."""
    return not (request.is_retracted or request.finished())
