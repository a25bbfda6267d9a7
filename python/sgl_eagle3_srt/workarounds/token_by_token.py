"""Gives the chat and Responses routes a stream in the chunks that a plain server's has.

Their parsers of tool calls and reasoning expect one token at a time, and lose text otherwise. The
cut is made where the tokenizer manager hands a stream over: after it has joined queued chunks, in
the worker that serves the request, and away from the scheduler. Text is only cut, never changed.
"""

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Sized
from typing import Any

from sglang.srt.managers import tokenizer_manager as stock
from sglang.srt.managers.detokenizer_manager import DetokenizerManager
from sglang.srt.runtime_context import get_serving
from sglang.srt.sampling.sampling_params import SamplingParams

from sgl_eagle3_srt.base.scope import speculates
from sgl_eagle3_srt.compat import hooks, versions
from sgl_eagle3_srt.compat.hooks import Around

_CHAT = "srt.entrypoints.openai.serving_chat.OpenAIServingChat"
_RESPONSES = "srt.entrypoints.openai.serving_responses.OpenAIServingResponses"

Chunk = dict[str, Any]
Stream = AsyncGenerator[Chunk, None]

_Req = hooks.theirs(versions.REQUEST)
_printable_text = inspect.unwrap(hooks.theirs(versions.PRINTABLE_TEXT))  # as a plain server has it
_COUNTS = ("completion_tokens", "reasoning_tokens", "output_token_logprobs_length")
_SETTINGS = "stop stop_regex stream_interval skip_special_tokens spaces_between_special_tokens"


@Around(f"{_CHAT}._generate_chat_stream", "adapted_request request")
def mark_chat(
    original: Callable[..., Any],
    chat: Any,
    adapted_request: Any,
    request: Any,
    *args: Any,
    **kw: Any,
) -> Any:
    """Which log-probabilities a chat stream has depends on its chunks too."""
    if request.logprobs or chat.reasoning_parser or chat._tool_call_parsing_active(request):
        adapted_request._eagle3_is_parsed = True
    return original(chat, adapted_request, request, *args, **kw)


@Around(f"{_RESPONSES}._generate_with_builtin_tools", "request_id request_prompt adapted_request")
def mark_response(
    original: Callable[..., Any],
    responses: Any,
    request_id: str,
    prompt: Any,
    *args: Any,
    **kw: Any,
) -> Any:
    adapted_request = args[0] if args else kw["adapted_request"]
    adapted_request._eagle3_is_parsed = adapted_request.stream
    return original(responses, request_id, prompt, *args, **kw)


@Around("srt.managers.tokenizer_manager.TokenizerManager.generate_request", "obj")
def cut_stream(
    original: Callable[..., Stream], manager: Any, obj: Any, *args: Any, **kw: Any
) -> Stream:
    stream = original(manager, obj, *args, **kw)
    if not (getattr(obj, "_eagle3_is_parsed", False) and speculates()):
        return stream
    return _cut(stream, manager, (manager.preferred_sampling_params or {}) | obj.sampling_params)


async def _cut(stream: Stream, manager: Any, sampling: dict[str, Any]) -> Stream:
    choices: defaultdict[int, _Choice] = defaultdict(lambda: _Choice(manager, sampling))
    async with contextlib.aclosing(stream):  # which ends the request if its client has left
        async for chunk in stream:
            for piece in choices[chunk.get("index", 0)].pieces(chunk):
                yield piece


class _Choice:
    """One answer so far, and how much of it has been passed on."""

    def __init__(self, manager: Any, sampling: dict[str, Any]) -> None:
        self._is_incremental = manager.incremental_streaming_output
        self._plain = _PlainStream(manager, sampling)
        self._text, self._sent_text, self._sent_tokens = "", 0, 0
        self._unsent: defaultdict[str, list[Any]] = defaultdict(list)  # an entry for each token

    def pieces(self, chunk: Chunk) -> Iterator[Chunk]:
        meta, plain = chunk["meta_info"], self._plain
        known, count = len(plain.tokens), meta.get("completion_tokens", 0)
        if self._is_incremental:
            self._text += chunk["text"]
            tokens = chunk["output_ids"][: count - known]  # an abort repeats the last one
            for key in meta.keys() & stock._INCREMENTAL_STREAMING_META_INFO_KEYS:
                self._unsent[key] += meta[key]
        else:
            self._text, tokens = chunk["text"], chunk["output_ids"][known:count]
        is_last = meta["finish_reason"] is not None
        for token in tokens[: -1 if is_last else None]:
            if plain.sends(token):
                if len(plain.tokens) == count:
                    plain.align(len(self._text))
                counts = {key: min(meta[key], len(plain.tokens)) for key in meta.keys() & _COUNTS}
                yield self._piece(chunk, plain.text_length, finish_reason=None, **counts)
        if is_last:
            plain.tokens += tokens[-1:]
            yield self._piece(chunk, len(self._text))

    def _piece(self, chunk: Chunk, end: int, **changes: Any) -> Chunk:
        tokens, meta = self._plain.tokens, chunk["meta_info"] | changes
        start, first = self._sent_text, self._sent_tokens
        self._sent_text, self._sent_tokens = max(start, min(end, len(self._text))), len(tokens)
        if self._is_incremental:
            text, tokens = self._text[start : self._sent_text], tokens[first:]
            for key, entries in self._unsent.items():
                meta[key], entries[:] = entries[: len(tokens)], entries[len(tokens) :]
        else:
            text = self._text[: self._sent_text]
        return chunk | {"text": text, "output_ids": tokens, "meta_info": meta}


class _PlainStream:
    """After which tokens a plain server sends a chunk, and how long its text then is."""

    def __init__(self, manager: Any, sampling: dict[str, Any]) -> None:
        self.tokens: list[int] = []
        self.text_length = 0
        self._manager, self._vocab_size = manager, _vocab_size(manager.tokenizer)
        given = {name: sampling[name] for name in _SETTINGS.split() if name in sampling}
        self._settings = SamplingParams(**given)
        self._settings.normalize(manager.tokenizer)
        self._interval = self._settings.stream_interval or get_serving().stream_interval
        self._request = _Req.__new__(_Req)  # with only what its search for stops reads
        self._request.sampling_params, self._request.output_ids = self._settings, self.tokens
        self._request.tokenizer = manager.tokenizer
        # Some tokenizers drop a first token's space, so tokens are decoded after earlier ones.
        self._context = manager.tokenizer.encode("\n", add_special_tokens=False)
        self._sent = self._whole_tokens = self._whole_length = 0  # whole: not inside a character

    def sends(self, token: int) -> bool:
        self.tokens.append(token)
        is_due = not self._sent or len(self.tokens) - self._sent >= self._interval
        if not is_due or self._request.check_match_stop_str_prefix():
            return False
        self._sent, settings = len(self.tokens), self._settings
        # A model's vocabulary can be padded. The detokenizer reads such a token as the first.
        new = [each * (each < self._vocab_size) for each in self.tokens[self._whole_tokens :]]
        before, after = DetokenizerManager._grouped_batch_decode(
            self._manager,  # only its tokenizer is read
            [self._context, self._context + new],
            [settings.skip_special_tokens] * 2,
            [settings.spaces_between_special_tokens] * 2,
        )
        text = after[len(before) :]
        if text and not text.endswith("\ufffd"):
            self._context, self._whole_tokens = new, self._sent
            self.text_length = self._whole_length = self._whole_length + len(text)
        else:
            self.text_length = self._whole_length + len(_printable_text(text))
        return True

    def align(self, length: int) -> None:
        """The detokenizer has the last word, should a text depend on how its tokens are grouped."""
        if self._whole_tokens == len(self.tokens):
            self.text_length = self._whole_length = length


@functools.cache
def _vocab_size(tokenizer: Any) -> int:
    return len(tokenizer) if isinstance(tokenizer, Sized) else tokenizer.vocab_size
