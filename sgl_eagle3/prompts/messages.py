"""What a chat is made of, and the checks on any value that goes into one."""

import json
from typing import Any, Literal, NotRequired, TypedDict

Json = dict[str, Any]


class Message(TypedDict):
    """As in OpenAI's chat API. A key without a value is absent, so plain chats keep their hash."""

    role: str
    content: str
    parts: NotRequired[list[str]]  # of `content`, if several: templates join them differently
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[Json]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    # Only on the user's first message, which every cut of a chat keeps:
    request: NotRequired[Json]  # tools, and the options that a template reads
    templated: NotRequired[Literal["opening", "whole"]]  # how much of a rendered chat to use


Conversation = list[Message]


class UnusableRow(ValueError):
    """The row holds no prompt; the text says why."""


def first_question(conversation: Conversation) -> Message:
    return next(message for message in conversation if message["role"] == "user")


def field_name(spelling: str) -> str:
    return spelling.strip().lower()


def filled_fields(row: Json) -> Json:
    return {field_name(key): value for key, value in row.items() if not is_blank(value)}


def first_of(fields: Json, names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def is_blank(value: Any) -> bool:
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def checked_text(value: Any) -> str:
    if not isinstance(value, str):
        raise UnusableRow(f"expected text, found {ascii(value)[:40]}")
    try:
        value.encode()
    except UnicodeEncodeError:  # JSON can spell it, but no tokenizer takes it
        raise UnusableRow("the text has half of a surrogate pair") from None
    return value


def to_json(value: Any, what: str) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise UnusableRow(f"{what} cannot be written as JSON") from None
    return checked_text(text)


def from_json(value: Any, what: str) -> Any:
    """Tables, and many logs, hold nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UnusableRow(f"{what} is not valid JSON") from None
