"""Makes a step's several tokens end an answer, and reach a client, as single ones would."""

from collections.abc import Callable
from typing import Any

from sgl_eagle3_srt.base.scope import speculates
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, patched
from sgl_eagle3_srt.compat.protocols import Request

_OUTPUTS = "srt.managers.scheduler_components.output_streamer._GenerationStreamAccumulator"


@Around(f"{versions.REQUEST}.update_finish_state", "new_accepted_len")
def finish_token_by_token(
    original: Callable[[Any, int], None], request: Request, new_accepted_len: int = 1
) -> None:
    """SGLang searches all of a step's tokens for one stop after another.

    So the stop listed first wins over an earlier one, and any string over an earlier stop token.
    """
    settings = request.sampling_params
    has_text_stops = settings.stop_strs or settings.stop_regex_strs
    if new_accepted_len > 1 and has_text_stops and speculates():
        _replay(original, request, new_accepted_len)
    else:
        original(request, new_accepted_len)
    if request.finished_len is not None and speculates():
        # 0.5.23 also counts the reasoning that the last step accepted past the end.
        request.reasoning_tokens = min(request.reasoning_tokens, request.finished_len)


def _replay(check: Callable[[Any, int], None], request: Request, count: int) -> None:
    """Tokens past the stop stay in `output_ids`, since their KV slots are committed."""
    *earlier, last = request.output_ids[-count:]
    del request.output_ids[-count:]
    with patched(request, "grammar", None):  # it has already advanced to the step's end
        for token in earlier:
            request.output_ids.append(token)
            check(request, 1)
    request.output_ids.append(last)
    check(request, 1)


@Around(f"{_OUTPUTS}.accept", "req")
def hold_back(original: Callable[..., None], outputs: Any, *, req: Request) -> None:
    """Sends no text that may turn out to be the start of a stop, which the final text leaves out.

    SGLang holds back only whole characters of a stop string, and only when it streams. What slips
    through otherwise depends on where the steps end.
    """
    settings = req.sampling_params
    if (settings.stop_strs or settings.stop_regex_strs) and not req.finished():
        # An unstreamed answer also goes to the detokenizer in parts.
        is_due = req.stream or len(req.output_ids) % outputs.default_force_stream_interval == 0
        if is_due and speculates() and _may_be_in_a_stop(req):
            return
    original(outputs, req=req)


def _may_be_in_a_stop(request: Request) -> bool:
    """A regex counts too: SGLang trims it where the text spells the pattern itself."""
    settings, tail = request.sampling_params, request.tail_str().rstrip("\ufffd")
    return any(
        tail.endswith(stop[:length])
        for stop in (*settings.stop_strs, *settings.stop_regex_strs)
        for length in range(1, min(len(stop), len(tail)) + 1)
    )


@Around(versions.PRINTABLE_TEXT, "text")
def whole_characters(original: Callable[[str], str], text: str) -> str:
    """When a step ends inside a character, SGLang sends the text up to a guessed word boundary.

    If a later guess is shorter, it sends the difference again. Whole characters only grow.
    """
    return text.rstrip("\ufffd") if speculates() else original(text)
