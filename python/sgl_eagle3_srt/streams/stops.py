"""Ends an answer at the token where a plain server ends it.

SGLang searches all of a step's tokens for one stop after another. So the stop that is listed first
wins over an earlier one, and any stop string wins over an earlier stop token.
"""

from collections.abc import Callable
from typing import Any

from sgl_eagle3_srt.base.scope import speculates
from sgl_eagle3_srt.compat.patching import patched


def finish_token_by_token(
    original: Callable[[Any, int], None], request: Any, new_accepted_len: int = 1
) -> None:
    settings = request.sampling_params
    has_text_stops = settings.stop_strs or settings.stop_regex_strs
    if new_accepted_len > 1 and has_text_stops and speculates():
        _replay(original, request, new_accepted_len)
    else:
        original(request, new_accepted_len)
    if request.finished_len is not None and speculates():
        # 0.5.23 also counts the reasoning that the last step accepted past the end.
        request.reasoning_tokens = min(request.reasoning_tokens, request.finished_len)


def _replay(check: Callable[[Any, int], None], request: Any, count: int) -> None:
    """Tokens past the stop stay in `output_ids`, since their KV slots are committed."""
    *earlier, last = request.output_ids[-count:]
    del request.output_ids[-count:]
    with patched(request, "grammar", None):  # it has already advanced to the step's end
        for token in earlier:
            request.output_ids.append(token)
            check(request, 1)
    request.output_ids.append(last)
    check(request, 1)
