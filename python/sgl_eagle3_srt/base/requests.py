"""Tells users' requests from those that the server makes for itself."""

import uuid
from typing import Any

_OURS = "sgl-eagle3-"


def new_request_id() -> str:
    return f"{_OURS}{uuid.uuid4().hex}"


def is_a_users(request: Any) -> bool:
    return not request.rid.startswith((_OURS, "HEALTH_CHECK"))


def is_running(request: Any) -> bool:
    """The overlap scheduler takes one step more for a request that has ended."""
    return not (request.is_retracted or request.finished())
