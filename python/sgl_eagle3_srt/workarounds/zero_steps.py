"""A step without drafts verifies the last token, which SGLang 0.5.23 keeps in int32."""

from collections.abc import Callable
from typing import Any


def with_int64_candidates(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """CUDA's verify kernels refuse any other type. Only the overlap scheduler converts it."""
    verify_input = original(*args, **kwargs)
    verify_input.draft_token = verify_input.draft_token.long()
    return verify_input
