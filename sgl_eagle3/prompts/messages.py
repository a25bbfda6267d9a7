"""A chat as OpenAI's API spells it: its messages, its tools, and the options of its request."""

import json
from array import array
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

Json = dict[str, Any]

_DEFINITION_KEYS = ("name", "description", "parameters", "strict", "defer_loading")
_ARGUMENT_KEYS = ("arguments", "input", "args", "parameters")

TOOL_FIELDS = ("tools", "functions", "available_tools", "tool_definitions")
REQUEST_FIELDS = (
    *TOOL_FIELDS,
    *("tool_choice", "chat_template_kwargs", "enable_thinking", "reasoning_effort"),
)


class Tokens(NamedTuple):
    prompt: "array[int]"
    answer: "array[int]"
    target: str | None  # that wrote the answer, as a recording names it


class Logged(NamedTuple):
    route: str
    fields: Json  # beside the prompt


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
    templated: NotRequired[Literal["opening", "whole", "bare"]]  # what to use of a rendered text
    logged: NotRequired[Logged]
    tokens: NotRequired[Tokens]  # if the text is not known; `content` then only describes it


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


def _tool_definitions(value: Any, left_out: list[str]) -> list[Json]:
    found = []
    for tool in _objects(value, "a tool"):
        for each in _objects(tool.get("functionDeclarations", tool), "a tool"):
            function = _object(each.get("function") or each, "a tool")
            if not isinstance(function.get("name"), str):
                left_out.append("a tool that is not a named function, such as a built-in search")
                continue
            # In the given order, since templates print a definition as it is.
            keys = {key: "parameters" if key == "input_schema" else key for key in function}
            kept = {new: function[old] for old, new in keys.items() if new in _DEFINITION_KEYS}
            if "parameters" in kept:
                kept["parameters"] = from_json(kept["parameters"], "a tool's 'parameters'")
            found.append({"type": "function", "function": kept})
    return found


def tool_calls(value: Any) -> list[Json]:
    return [_call(each) for each in _objects(value, "a tool call")]


def _call(call: Json) -> Json:
    function = _object(call.get("function") or call, "a tool call")
    if not isinstance(function.get("name"), str):
        raise UnusableRow("a tool call names no function")
    given = first_of(function, _ARGUMENT_KEYS)
    arguments = {} if is_blank(given) else from_json(given, "a tool call's 'arguments'")
    if not isinstance(arguments, dict):
        raise UnusableRow("a tool call's 'arguments' is not a JSON object")
    written = to_json(arguments, "a tool call")
    identifier = first_of(call, ("call_id", "id"))
    return ({} if identifier is None else {"id": checked_text(str(identifier))}) | {
        "type": "function",
        "function": {"name": checked_text(function["name"]), "arguments": written},
    }


def _objects(value: Any, what: str) -> list[Json]:
    value = from_json(value, what)
    if is_blank(value):
        return []
    return [_object(each, what) for each in (value if isinstance(value, list) else [value])]


def _object(value: Any, what: str) -> Json:
    value = from_json(value, what)
    if not isinstance(value, dict):
        raise UnusableRow(f"{what} is not a JSON object")
    return value


def request_options(fields: Json, left_out: list[str]) -> Json:
    """Only what changes a prompt's tokens."""
    try:
        tools = _tool_definitions(first_of(fields, TOOL_FIELDS), left_out)
    except UnusableRow as reason:
        left_out.append(f"the tools, since {reason}")
        tools = []
    variables = from_json(fields.get("chat_template_kwargs", {}), "'chat_template_kwargs'")
    if not isinstance(variables, dict):
        raise UnusableRow("'chat_template_kwargs' is not a JSON object")
    if "chat_template" in variables:
        raise UnusableRow("the row brings a chat template of its own, which is never run")
    if "tools" in variables:
        raise UnusableRow("'tools' belongs beside 'chat_template_kwargs', not within it")
    if isinstance(fields.get("enable_thinking"), bool):
        variables = {"enable_thinking": fields["enable_thinking"]} | variables
    reasoning = fields.get("reasoning")
    effort = reasoning.get("effort") if isinstance(reasoning, dict) else None
    options = {
        "tools": _offered(tools, fields.get("tool_choice")),
        "reasoning_effort": effort or fields.get("reasoning_effort"),
        "chat_template_kwargs": variables,
    }
    options = {key: value for key, value in options.items() if value}
    to_json(options, "the tools or options")
    return options


def _offered(tools: list[Json], choice: Any) -> list[Json]:
    """SGLang shows the model only the tools that it may call."""
    if isinstance(choice, dict):
        named = choice.get("function", choice)
        if isinstance(named, dict) and "name" in named:
            return [tool for tool in tools if tool["function"]["name"] == named["name"]]
        choice = choice.get("type")
    return [] if choice == "none" else tools


def as_request(conversation: Conversation) -> Json:
    """The chat as a body for /v1/chat/completions or /tokenize."""
    options = first_question(conversation).get("request", {})
    return {"messages": list(map(_as_sent, conversation)), **options}


def _as_sent(message: Message) -> Json:
    sent = {
        k: v for k, v in message.items() if k not in ("parts", "request", "templated", "logged")
    }
    if "parts" in message:
        sent["content"] = [{"type": "text", "text": text} for text in message["parts"]]
    return sent
