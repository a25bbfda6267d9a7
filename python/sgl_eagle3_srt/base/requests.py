"""Tells users' requests from the server's own, and those that want drafts from the others."""

import uuid
from typing import Any

_OURS = "sgl-eagle3-"


def new_request_id() -> str:
    return f"{_OURS}{uuid.uuid4().hex}"


def is_a_users(request: Any) -> bool:
    return not request.rid.startswith((_OURS, "HEALTH_CHECK"))


def wants_drafts(request: Any) -> bool:
    given = request.sampling_params.custom_params
    return not isinstance(given, dict) or given.get("eagle3_drafts") is not False


def is_running(request: Any) -> bool:
    """The overlap scheduler takes one step more for a request that has ended."""
    return not (request.is_retracted or request.finished())
