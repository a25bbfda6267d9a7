"""Turns one row of a data set, in any of the usual shapes, into a chat."""

import contextlib
from typing import Any, TypedDict


class Message(TypedDict):
    role: str
    content: str


Conversation = list[Message]

# A row with several of these is read from the first that is filled in.
LIST_FIELDS = ("messages", "conversations", "conversation", "turns")
PROMPT_FIELDS = (*LIST_FIELDS, "instruction", "question", "prompt")
_EXTRA_FIELDS = ("input", "context")
_SYSTEM_FIELDS = ("system", "system_prompt")
_ANSWER_FIELDS = ("output", "response", "answer", "completion")
KNOWN_FIELDS = (*PROMPT_FIELDS, *_EXTRA_FIELDS, *_SYSTEM_FIELDS, *_ANSWER_FIELDS)
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}


class UnusableRow(ValueError):
    """The row holds no prompt; the text says why."""


def field_name(spelling: str) -> str:
    return spelling.strip().lower()


def to_conversation(row: Any, whole: bool = False) -> Conversation:
    """The row's messages, up to and including the first from the user unless `whole`."""
    if not isinstance(row, dict):
        return _messages(row, whole)
    fields = {field_name(key): value for key, value in row.items() if not _is_blank(value)}
    name = next((name for name in PROMPT_FIELDS if name in fields), None)
    if name is None:
        raise UnusableRow(f"no text under any of {', '.join(PROMPT_FIELDS)}")
    if name in LIST_FIELDS and not isinstance(fields[name], list):
        raise UnusableRow(f"'{name}' is not a list")

    conversation = _messages(fields[name], whole)
    if name == "instruction":
        for extra in _EXTRA_FIELDS:
            if extra in fields:
                conversation[-1]["content"] += "\n\n" + _text(fields[extra])
    system = next((fields[name] for name in _SYSTEM_FIELDS if name in fields), None)
    if system is not None and conversation[0]["role"] != "system":
        conversation.insert(0, Message(role="system", content=_text(system)))
    answer = next((fields[name] for name in _ANSWER_FIELDS if name in fields), None)
    if whole and answer is not None and name not in LIST_FIELDS:
        conversation += _answer(answer)
    return conversation


def _answer(value: Any) -> Conversation:
    if isinstance(value, list):  # TRL's prompt and completion, each a list of messages
        return [_message(turn, bare_role="assistant") for turn in value]
    is_number = isinstance(value, int | float)
    return [Message(role="assistant", content=str(value) if is_number else _text(value))]


def _messages(turns: Any, whole: bool) -> Conversation:
    messages = _opening(turns)
    if whole and isinstance(turns, list):
        with contextlib.suppress(UnusableRow):  # a tool call or an image ends what can be kept
            for turn in turns[len(messages) :]:
                messages.append(_message(turn))
    return messages


def _opening(turns: Any) -> Conversation:
    conversation = []
    for turn in turns if isinstance(turns, list) else [turns]:
        message = _message(turn)
        conversation.append(message)
        if message["role"] == "user":
            if _is_blank(message["content"]):
                raise UnusableRow("the user's message is empty")
            return conversation
    raise UnusableRow("no message from the user")


def _message(turn: Any, bare_role: str = "user") -> Message:
    if not isinstance(turn, dict):
        return Message(role=bare_role, content=_text(turn))
    role = turn.get("role", turn.get("from"))
    if not isinstance(role, str):
        raise UnusableRow("a message has no 'role' or 'from'")
    role = field_name(role)
    content = _text(turn.get("content", turn.get("value")))
    return Message(role=_ROLE_ALIASES.get(role, role), content=content)


def _text(content: Any) -> str:
    if isinstance(content, list):  # OpenAI's content parts
        if not all(isinstance(part, dict) and "text" in part for part in content):
            raise UnusableRow("a message has parts other than text")
        return "".join(_text(part["text"]) for part in content)
    if not isinstance(content, str):
        raise UnusableRow(f"expected text, found {ascii(content)[:40]}")
    try:
        content.encode()
    except UnicodeEncodeError:  # JSON can spell it, but no tokenizer takes it
        raise UnusableRow("the text has half of a surrogate pair") from None
    return content


def _is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())
