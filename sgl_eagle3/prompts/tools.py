"""Tool definitions and calls, from each vendor's spelling to that of OpenAI's chat API."""

from typing import Any

from sgl_eagle3.prompts.messages import (
    Json,
    UnusableRow,
    checked_text,
    first_of,
    from_json,
    is_blank,
    to_json,
)

_DEFINITION_KEYS = ("name", "description", "parameters", "strict", "defer_loading")
_ARGUMENT_KEYS = ("arguments", "input", "args", "parameters")


def tool_definitions(value: Any, left_out: list[str]) -> list[Json]:
    found = []
    for tool in _objects(value, "a tool"):
        for each in _objects(tool.get("functionDeclarations", tool), "a tool"):
            function = _function(each, "a tool")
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
    function = _function(call, "a tool call")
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


def _function(entry: Json, what: str) -> Json:
    return _object(entry.get("function") or entry, what)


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
