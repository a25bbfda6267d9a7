"""Sends no text that may turn out to be the start of a stop, which the final text leaves out.

SGLang holds back only whole characters of a stop string, and only when it streams. What slips
through otherwise depends on where the steps end.
"""

from collections.abc import Callable
from typing import Any

from sgl_eagle3_srt.base.scope import speculates


def hold_back(original: Callable[..., None], outputs: Any, *, req: Any) -> None:
    settings = req.sampling_params
    if (settings.stop_strs or settings.stop_regex_strs) and not req.finished():
        # An unstreamed answer also goes to the detokenizer in parts.
        is_due = req.stream or len(req.output_ids) % outputs.default_force_stream_interval == 0
        if is_due and speculates() and _may_be_in_a_stop(req):
            return
    original(outputs, req=req)


def _may_be_in_a_stop(request: Any) -> bool:
    """A regex counts too: SGLang trims it where the text spells the pattern itself."""
    settings, tail = request.sampling_params, request.tail_str().rstrip("\ufffd")
    return any(
        tail.endswith(stop[:length])
        for stop in (*settings.stop_strs, *settings.stop_regex_strs)
        for length in range(1, min(len(stop), len(tail)) + 1)
    )
