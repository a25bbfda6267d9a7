"""One logged turn, as any of the usual APIs and data sets spell it, to OpenAI's messages."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from sgl_eagle3.errors import sanitized
from sgl_eagle3.prompts.messages import (
    Conversation,
    Json,
    Message,
    UnusableRow,
    checked_text,
    field_name,
    filled_fields,
    first_of,
    is_blank,
    to_json,
    tool_calls,
)
from sgl_eagle3.prompts.unread import unread_fields

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")
_ROLE_KEYS = ("role", "from", "speaker", "author")
_CONTENT_KEYS = ("content", "value", "parts", "text", "message")
_CALL_KEYS = ("tool_calls", "function_call", "function_calls")
_CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id")
_READ = (*_ROLE_KEYS, *_CONTENT_KEYS, *_CALL_KEYS, *_CALL_ID_KEYS, *REASONING_FIELDS, "name")

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("assistant_final", "assistant_commentary"), "assistant"),
    **dict.fromkeys(("observation", "ipython", "tool_response", "function_response"), "tool"),
}
# Each is a role in some logs, and the type of an item or of a part in others.
_REASONING = ("assistant_analysis", "analysis", "reasoning", "thinking")
_CALLS = ("function_call", "tool_call", "tool_use")
_RESULTS = ("function_call_output", "tool_result")
_HARMONY_TOOL = "functions."
_OPENS_A_CHAT = re.compile(
    r"""[\s\["'\\]*\{.{0,2000}?(?<=["'])(role|from)[\\"']+:[\s\\"']+(system|user|human|assistant)""",
    re.DOTALL,
)
_CHAT_ROLES = ("system", "developer", "user", "assistant")


def is_turn(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = set(map(field_name, value))
    return bool(keys.intersection(_ROLE_KEYS[:3]) and keys & {*_CONTENT_KEYS, *_CALL_KEYS})


def role_of(turn: Json) -> str:
    role = first_of(filled_fields(turn), (*_ROLE_KEYS, "type"))
    if isinstance(role, dict):  # Harmony's author
        role = role.get("role")
    if not isinstance(role, str):
        raise UnusableRow("a message has no 'role' or 'from'")
    name = field_name(checked_text(role))
    return "tool" if name.startswith(_HARMONY_TOOL) else _ALIASES.get(name, name)


def add_turn(chat: Conversation, turn: Any, left_out: list[str], bare_role: str = "user") -> None:
    """Some logs give an answer's reasoning, text and calls a turn each. They become one."""
    given = turn if isinstance(turn, dict) else {"role": bare_role, "content": turn}
    for message in list(_messages(given, left_out)):
        if chat and _continues(chat[-1], message):
            _merge(chat[-1], message)
        else:
            chat.append(message)


def is_only_reasoning(message: Message) -> bool:
    return "reasoning_content" in message and not (message["content"] or "tool_calls" in message)


def text_of(content: Any) -> str:
    return "".join(_texts(content))


def _continues(last: Message, new: Message) -> bool:
    only_calls = "tool_calls" in new and not (new["content"] or "reasoning_content" in new)
    return last["role"] == new["role"] == "assistant" and (only_calls or is_only_reasoning(last))


def _merge(message: Message, more: Message) -> None:
    message["content"] += more["content"]
    if thoughts := [m["reasoning_content"] for m in (message, more) if "reasoning_content" in m]:
        message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
    if calls := message.get("tool_calls", []) + more.get("tool_calls", []):
        message["tool_calls"] = calls


def _messages(turn: Json, left_out: list[str]) -> Iterator[Message]:
    role, fields = role_of(turn), filled_fields(turn)
    content = first_of({field_name(key): value for key, value in turn.items()}, _CONTENT_KEYS)
    recipient = str(fields.get("recipient", "all"))
    left_out.extend(unread_fields(fields, _READ))
    if role in _CALLS:
        yield _calling(content or turn)
    elif role == "assistant" and recipient != "all":
        name = recipient.removeprefix(_HARMONY_TOOL)
        yield _calling({"name": name, "arguments": text_of(content)})
    elif role in _REASONING or (role == "assistant" and fields.get("channel") == "analysis"):
        yield _thinking(content or fields.get("summary", ""), left_out)
    elif role in ("tool", "function", *_RESULTS):
        yield _result("tool" if role in _RESULTS else role, fields, fields.get("output", content))
    else:
        if role not in _ROLES:
            left_out.append(f"the role '{sanitized(role)}', unless the chat template knows it")
        yield from _spoken(role, fields, content, left_out)


def _spoken(role: str, fields: Json, content: Any, left_out: list[str]) -> Iterator[Message]:
    extras = []
    if (reasoning := first_of(fields, REASONING_FIELDS)) is not None:
        extras.append(_thinking(reasoning, left_out))
    texts: list[str] = []
    results: list[Message] = []
    for part in content if isinstance(content, list) else [] if content is None else [content]:
        found = _special_part(part, left_out) if isinstance(part, dict) else None
        if found is None:
            texts += _texts([part] if isinstance(content, list) else part)
        else:
            (results if found["role"] == "tool" else extras).append(found)
    if (calls := first_of(fields, _CALL_KEYS)) is not None:
        extras.append(_calling(calls))
    extras = [extra for extra in extras if len(extra) > 2]
    if content is None and not extras:
        raise UnusableRow("a message has no content")
    yield from results
    if texts or extras or not results:
        message = _saying(role, texts)
        if role != "assistant" and extras:
            left_out.append(f"reasoning or tool calls in a message of the role '{sanitized(role)}'")
        for extra in extras if role == "assistant" else ():
            _merge(message, extra)
        yield message


def _special_part(part: Json, left_out: list[str]) -> Message | None:
    kind = part.get("type")
    if kind in (*_REASONING, "redacted_thinking") or part.get("thought") is True:
        return _thinking(first_of(part, ("thinking", "text")) or "", left_out)
    if kind in _CALLS or "functionCall" in part:
        return _calling(part.get("functionCall", part))
    if kind in _RESULTS:
        return _result("tool", part, part.get("content"))
    if isinstance(response := part.get("functionResponse"), dict):
        return _result("tool", response, response.get("response"))
    return None


def _saying(role: str, texts: list[str]) -> Message:
    message = Message(role=role, content="".join(texts))
    if len(texts) > 1:
        message["parts"] = texts
    return message


def _thinking(content: Any, left_out: list[str]) -> Message:
    if is_blank(text := text_of(content)):
        left_out.append("reasoning that was logged without its text")
        return Message(role="assistant", content="", reasoning_content="")
    return Message(role="assistant", content="", reasoning_content=text)


def _calling(given: Any) -> Message:
    message = Message(role="assistant", content="")
    if calls := tool_calls(given):
        message["tool_calls"] = calls
    return message


def _result(role: str, fields: Json, content: Any) -> Message:
    is_parts = isinstance(content, list) and all(map(_is_part, content))
    if content is None or isinstance(content, str) or is_parts:
        message = _saying(role, _texts(content or ""))
    else:
        message = Message(role=role, content=to_json(content, "a tool's result"))
    if (identifier := first_of(fields, _CALL_ID_KEYS)) is not None:
        message["tool_call_id"] = checked_text(str(identifier))
    if not is_blank(fields.get("name")):
        message["name"] = checked_text(fields["name"])
    return message


def _is_part(value: Any) -> bool:
    """A tool may also answer with a list of records of its own."""
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type"))
    return value.keys() == {"text"} or any(word in kind for word in ("text", "image", "audio"))


def _texts(content: Any) -> list[str]:
    if not isinstance(content, list):
        return [checked_text(content)]
    for part in content:
        if isinstance(part, dict) and part.get("text") is None:
            kind = part.get("type") or next(iter(part), "empty")
            raise UnusableRow(f"a message has a part other than text ({sanitized(kind)})")
    return [checked_text(part["text"] if isinstance(part, dict) else part) for part in content]


def stored_chat(value: Any) -> Any:
    """The messages, request or reply that a string spells out. Any other value is left as it is."""
    if isinstance(value, list):
        return [stored_chat(each) if isinstance(each, str) else each for each in value]
    if not isinstance(value, str) or not re.match(r'\s*("?[\[{])', value):
        return value
    try:
        parsed, end = json.JSONDecoder(strict=False).raw_decode(text := value.strip())
    except (ValueError, RecursionError):
        if not _OPENS_A_CHAT.match(value):
            return value
        try:  # pandas writes a list into a table as Python does
            parsed, end = ast.literal_eval(text), len(text)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise UnusableRow("a chat is stored as text, and is not valid JSON") from None
    if isinstance(parsed, str | list):  # it may be encoded twice
        parsed = stored_chat(parsed)
    return parsed if end == len(text) and _holds_turns(parsed) else value


def _holds_turns(value: Any, depth: int = 6) -> bool:
    with contextlib.suppress(UnusableRow):
        if is_turn(value) and role_of(value) in _CHAT_ROLES:
            return True
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > 0 and any(_holds_turns(part, depth - 1) for part in parts)
