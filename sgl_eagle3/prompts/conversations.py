"""Turns one row of a data set or a log, in any of the usual shapes, into a chat."""

import contextlib
from typing import Any

from sgl_eagle3.prompts.messages import (
    REQUEST_FIELDS,
    TOOL_FIELDS,
    Conversation,
    Json,
    Message,
    UnusableRow,
    filled_fields,
    first_of,
    first_question,
    from_json,
    is_blank,
    request_options,
)
from sgl_eagle3.prompts.templated import is_templated, is_transcript
from sgl_eagle3.prompts.turns import (
    REASONING_FIELDS,
    add_turn,
    is_only_reasoning,
    is_turn,
    role_of,
    stored_chat,
    text_of,
)
from sgl_eagle3.prompts.unread import is_log_record, unread_fields

# A row with several of these is read from the first that is filled in.
LIST_FIELDS = ("messages", "conversations", "conversation", "turns")
PROMPT_FIELDS = (*LIST_FIELDS, "instruction", "question", "prompt")
# These count only in a row without the above, and without a list of messages under another name.
LESSER_FIELDS = ("input", "inputs", "query", "problem", "text")
WRAPPERS = ("request", "body")
_EXTRA_FIELDS = ("input", "context")
_SYSTEM_FIELDS = ("system", "system_prompt", "systeminstruction")
_ANSWER_FIELDS = ("output", "response", "answer", "completion")
_UNREAD_ANSWER_FIELDS = ("solution", "chosen")  # reported where a row is left without an answer
KNOWN_FIELDS = (
    *(*PROMPT_FIELDS, *LESSER_FIELDS, *WRAPPERS, *_EXTRA_FIELDS),
    *(*_SYSTEM_FIELDS, *_ANSWER_FIELDS, *REQUEST_FIELDS, "instructions"),
)
UNANSWERED = "the user's last message, which has no answer"
_EFFORT_ROLE = "assistant_reasoning_effort"


def is_row(document: Json) -> bool:
    """Or else it may be a wrapper around a list of rows."""
    fields = _unwrapped(filled_fields(document))
    return any(
        name in PROMPT_FIELDS or (name in LESSER_FIELDS and isinstance(value, str))
        for name, value in fields.items()
    ) or any(map(_is_chat, fields.values()))


def to_conversation(row: Any, whole: bool, left_out: list[str]) -> Conversation:
    """The row's messages, up to and including the first from the user unless `whole`.

    What the row holds beyond that, and a model would have seen, is named in `left_out`.
    """
    fields = _unwrapped(filled_fields(row)) if isinstance(row, dict) else {"prompt": row}
    name = _prompt_field(fields)
    value = _prompt(name, fields.pop(name))
    if isinstance(value, dict) and not is_turn(value) and is_row(value):  # a whole request
        return to_conversation(fields | filled_fields(value), whole, left_out)
    answer = _take(fields, _ANSWER_FIELDS)
    if isinstance(value, str) and (is_templated(value) or name == "text" and is_transcript(value)):
        text = text_of(value) + (text_of(answer) if whole and answer is not None else "")
        chat = [Message(role="user", content=text, templated="whole" if whole else "opening")]
    else:
        turns, settings = _without_settings(value if isinstance(value, list) else [value])
        chat, rest = _opening(turns, left_out)
        _complete_opening(chat, name, fields)
        if options := request_options(settings | fields, left_out):
            first_question(chat)["request"] = options
        fields = {key: each for key, each in fields.items() if key not in REQUEST_FIELDS}
        if not whole or isinstance(fields.get("reasoning"), dict):  # the latter is an option
            _take(fields, REASONING_FIELDS)
        if whole and _add_later_turns(chat, rest, left_out) and answer is not None:
            _add_answer(chat, name, answer, fields, left_out)
    if not whole or chat[-1]["role"] == "assistant":
        _take(fields, _UNREAD_ANSWER_FIELDS)
    left_out.extend(unread_fields(fields))
    return _finished(chat, left_out)


def _take(fields: Json, names: tuple[str, ...]) -> Any:
    """What is never taken from a row is reported."""
    values = [fields.pop(name) for name in names if name in fields]
    return values[0] if values else None


def _prompt(name: str, value: Any) -> Any:
    value = stored_chat(value)
    if name in LIST_FIELDS or (name not in PROMPT_FIELDS and _is_chat(value)):
        with contextlib.suppress(UnusableRow):
            value = from_json(value, name)
        if not isinstance(value, list):
            raise UnusableRow(f"'{name}' is not a list")
    return value


def _unwrapped(fields: Json) -> Json:
    """A log or a batch file holds the request in a field, perhaps with the response beside it."""
    for wrapper in WRAPPERS * 2:
        if wrapper in fields and not fields.keys() & PROMPT_FIELDS:
            with contextlib.suppress(UnusableRow):
                if isinstance(request := from_json(fields[wrapper], wrapper), dict):
                    del fields[wrapper]
                    fields = fields | filled_fields(request)
    return fields


def _prompt_field(fields: Json) -> str:
    usual = (name for name in PROMPT_FIELDS if name in fields)
    chats = (name for name, value in fields.items() if _is_chat(value))
    lesser = (name for name in LESSER_FIELDS if name in fields)
    name = next(usual, None) or next(chats, None) or next(lesser, None)
    if name == "text" and is_log_record(fields):
        raise UnusableRow("a record of a program's log, not a request")
    if name is None:
        raise UnusableRow(f"no text under any of {', '.join(PROMPT_FIELDS + LESSER_FIELDS)}")
    return name


def _is_chat(value: Any) -> bool:
    with contextlib.suppress(UnusableRow):
        if isinstance(value := stored_chat(value), list):
            return any(is_turn(turn) and role_of(turn) == "user" for turn in value)
    return False


def _without_settings(turns: list[Any]) -> tuple[list[Any], Json]:
    """Some data sets keep the tools or the reasoning effort among the messages."""
    kept, settings = [], {}
    for turn in turns:
        if isinstance(turn, dict):
            if turn.get("role", turn.get("from")) == _EFFORT_ROLE:
                settings["reasoning_effort"] = turn.get("content", turn.get("value"))
                continue
            if "tools" not in settings and not is_blank(tools := first_of(turn, TOOL_FIELDS)):
                settings["tools"] = tools
                turn = {key: value for key, value in turn.items() if key not in TOOL_FIELDS}
        kept.append(turn)
    return kept, settings


def _opening(turns: list[Any], left_out: list[str]) -> tuple[Conversation, list[Any]]:
    chat: Conversation = []
    for count, turn in enumerate(turns, start=1):
        add_turn(chat, turn, left_out)
        if chat[-1]["role"] == "user":
            if is_blank(chat[-1]["content"]):
                raise UnusableRow("the user's message is empty")
            return chat, turns[count:]
    raise UnusableRow("no message from the user")


def _complete_opening(chat: Conversation, name: str, fields: Json) -> None:
    for extra in _EXTRA_FIELDS if name == "instruction" else ():
        if extra in fields:
            chat[-1].pop("parts", None)
            chat[-1]["content"] += "\n\n" + text_of(fields.pop(extra))
    system = _take(fields, _SYSTEM_FIELDS + (("instructions",) if name == "input" else ()))
    if system is not None and chat[0]["role"] != "system":
        first: Conversation = []
        content = system.get("parts", system) if isinstance(system, dict) else system
        add_turn(first, {"role": "system", "content": content}, [])
        chat[:0] = first


def _add_later_turns(
    chat: Conversation, turns: list[Any], left_out: list[str], bare_role: str = "user"
) -> bool:
    """Whether all could be read."""
    try:
        for turn in turns:
            add_turn(chat, turn, left_out, bare_role)
    except UnusableRow as reason:
        left_out.append(f"the rest of the chat, from where {reason}")
        return False
    return True


def _add_answer(
    chat: Conversation, name: str, answer: Any, fields: Json, left_out: list[str]
) -> None:
    if name != "prompt" and chat[-1]["role"] == "assistant":
        return  # the field repeats or grades the chat's own answer
    try:  # a model may well answer in JSON that has a role in it
        answer = stored_chat(answer) if "assistant" in str(answer) else answer
    except UnusableRow as reason:
        left_out.append(f"the answer, since {reason}")
        return
    if name in LIST_FIELDS and not isinstance(answer, dict):
        left_out.append("an answer beside the list of messages; put it in the list")
        return
    turns = _answer_turns(answer)
    if isinstance(reasoning := first_of(fields, REASONING_FIELDS), str):
        _take(fields, REASONING_FIELDS)
        turns = [{"role": "reasoning", "content": reasoning}, *turns]
    _add_later_turns(chat, turns, left_out, bare_role="assistant")


def _answer_turns(answer: Any) -> list[Any]:
    if isinstance(answer, dict):  # a logged response
        answer = answer.get("body", answer)
    if isinstance(answer, dict):
        choices = first_of(answer, ("choices", "candidates"))
        if isinstance(choices, list) and choices and isinstance(choices[0], dict):
            return [first_of(choices[0], ("message", "content", "text"))]
        answer = answer.get("output", answer)
    if isinstance(answer, int | float):
        return [str(answer)]
    return answer if isinstance(answer, list) else [answer]


def _finished(chat: Conversation, left_out: list[str]) -> Conversation:
    """Ends the chat before reasoning that led to nothing, which would train an empty answer."""
    asked = chat.index(first_question(chat))
    for index, message in enumerate(chat):
        if index > asked and is_only_reasoning(message):
            left_out.append("the rest of the chat, from where reasoning has no answer")
            del chat[index:]
        elif message.get("reasoning_content") == "":
            del message["reasoning_content"]
    if chat[-1]["role"] == "user" and len(chat) > asked + 1:
        left_out.append(UNANSWERED)
    return chat
