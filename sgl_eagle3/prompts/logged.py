"""A log's row as the request that its client sent, for `bench` to send again."""

import contextlib
import re
from typing import Any

from sgl_eagle3.errors import sanitized
from sgl_eagle3.prompts.conversations import (
    KNOWN_FIELDS,
    PROMPT_FIELDS,
    UNANSWERED,
    WRAPPERS,
    to_conversation,
)
from sgl_eagle3.prompts.messages import (
    Conversation,
    Json,
    Logged,
    Message,
    UnusableRow,
    checked_text,
    field_name,
    first_question,
    from_json,
    to_json,
)
from sgl_eagle3.prompts.recorded import as_chat
from sgl_eagle3.prompts.unread import is_setting

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"

_NOT_SENT = re.compile(
    # What names an address, a file, code or a secret.
    r"(.*[_-])?(urls?|host|path|files?|data|config|keys?|token|secret|password|headers?)"
    r"|(lora|custom|session|bootstrap|disagg|mm|image|audio|video|auth|cookie|watermark).*|chat_template"
    # What ties a request to one server or user, or changes the form of the reply.
    r"|model|user|rid|cache_salt|priority|.*_rank|n|best_of|echo|stream.*|return_.*"
    # vLLM's schemas, which SGLang would ignore without a word.
    r"|guided_.*|structured_outputs"
)
_NUMBER = re.compile(r"temperature|top_k|(max|min)_\w*tokens")  # those that `bench` reads too
_OUTSIDE_SCHEMA = re.compile(r'\$ref\\*"\s*:\s*\\*"(?!#)')


def to_request(row: Any, whole: bool, left_out: list[str]) -> Conversation:
    """As `to_conversation`. The row's other fields go along, if it is a request."""
    body = _body(row) if isinstance(row, dict) else {}
    is_chat = "messages" in body
    is_native = not is_chat and bool(body.keys() & {"sampling_params", "input_ids"})
    has_settings = "tool_choice" in body or any(map(is_setting, body))
    if not (is_native or has_settings or (is_chat and "model" in body)):
        chat = _chat(row, whole, left_out)
        is_answered = any(message["role"] == "assistant" for message in chat)
        return chat if is_answered else chat[: chat.index(first_question(chat)) + 1]
    params = _fields(body.pop("sampling_params", {}), "'sampling_params'")
    if withheld := sorted(filter(_NOT_SENT.fullmatch, body | params)):
        left_out.append(f"what is not sent again: {sanitized(', '.join(withheld))}")
    fields = {
        name: value
        for name, value in (params if is_native else body | params).items()
        if name == "tool_choice" or name not in (*withheld, *KNOWN_FIELDS, "input_ids")
    }
    if is_native or (not is_chat and body.keys() >= {"model", "prompt"}):
        route, chat = GENERATE if is_native else COMPLETIONS, _bare(body)
    else:
        rest = {name: value for name, value in body.items() if not is_setting(name)}
        chat = _chat(rest, whole, left_out)
        route = COMPLETIONS if "templated" in chat[0] else CHAT
        fields = _as_openai(fields, left_out)
    fields |= {name: _number(name, fields[name]) for name in filter(_NUMBER.fullmatch, fields)}
    question = first_question(chat)
    if _OUTSIDE_SCHEMA.search(to_json([fields, question.get("request")], "the request")):
        raise UnusableRow("a schema refers to an address or a file, which a server might fetch")
    question["logged"] = Logged(route, fields)
    return chat


def _body(row: Json) -> Json:
    """Not what a log keeps around the request. A stop string may well be blank."""
    body = _fields(row, "the row")
    for wrapper in WRAPPERS * 2:
        if wrapper in body and not body.keys() & PROMPT_FIELDS:
            with contextlib.suppress(UnusableRow):
                body = _fields(body[wrapper], wrapper)
    return _fields(body.pop("extra_body", {}), "'extra_body'") | body


def _fields(value: Any, what: str) -> Json:
    if not isinstance(value := from_json(value, what), dict):
        raise UnusableRow(f"{what} is not a JSON object")
    return {field_name(name): each for name, each in value.items() if each not in (None, "")}


def _number(name: str, value: Any) -> float:
    """A table holds it as text."""
    if not isinstance(value := from_json(value, f"'{name}'"), int | float):
        raise UnusableRow(f"'{name}' is not a number")
    return int(value) if value % 1 == 0 else value


def _chat(row: Any, whole: bool, left_out: list[str]) -> Conversation:
    notes: list[str] = []
    chat = to_conversation(row, whole, notes)
    left_out.extend(note for note in notes if note != UNANSWERED)
    return chat


def _bare(body: Json) -> Conversation:
    """A prompt that gets no chat template."""
    prompt = body.get("input_ids") or body.get("prompt") or body.get("text")
    if isinstance(prompt, list):
        return as_chat(prompt)
    return [Message(role="user", content=checked_text(prompt), templated="bare")]


def _as_openai(fields: Json, left_out: list[str]) -> Json:
    if isinstance(choice := fields.get("tool_choice"), dict) and "function" not in choice:
        left_out.append("a 'tool_choice' that is not in the form of OpenAI's chats")
        del fields["tool_choice"]
    if "json_schema" in fields:  # SGLang's own spelling, which its route for chats lacks
        schema = {"name": "answer", "schema": from_json(fields.pop("json_schema"), "the schema")}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields
