"""A chat stream has the log-probabilities of the tokens whose text it has.

SGLang sends those of a whole step if the step has any text, and else none. So a plain stream leaves
out the stop, and what a speculating one leaves out depends on where its steps end.
"""

from collections.abc import AsyncIterator, Callable
from typing import Any

from sgl_eagle3_srt.base.scope import speculates

Entries = list[dict[str, Any]]


async def follow_the_text(
    original: Callable[..., AsyncIterator[str]], chat: Any, **update: Any
) -> AsyncIterator[str]:
    request, state = update["request"], update["stream_offsets"]  # the latter lasts for one stream
    unsent = ("logprobs", update["index"])
    has_parser = chat.reasoning_parser or chat.tool_call_parser  # then SGLang sends them all
    if request.logprobs and not has_parser and speculates():
        new = (update["choice_logprobs"] or {}).get("content", [])
        entries = _before_the_stop(state.get(unsent, []) + new, request, update["content"])
        if request.skip_special_tokens:
            special = chat.tokenizer_manager.tokenizer.all_special_tokens
            entries = [entry for entry in entries if entry["token"] not in special]
        state[unsent] = entries
        update["choice_logprobs"] = {"content": entries} if entries else None
    async for chunk in original(chat, **update):
        state.pop(unsent, None)
        yield chunk


def _before_the_stop(entries: Entries, request: Any, content: Any) -> Entries:
    stop = (content["meta_info"].get("finish_reason") or {}).get("matched")
    if stop is None or request.no_stop_trim:
        return entries
    if isinstance(stop, int):
        return entries[:-1]
    tail = ""
    for start in reversed(range(len(entries))):
        tail = entries[start]["token"] + tail
        if tail.startswith(stop):
            return entries[:start]
    return entries
