"""A chat as SGLang's chat endpoint hands it to a Jinja template, null for null."""

import json
import re
from importlib import metadata
from typing import Any

from sgl_eagle3.prompts.messages import Conversation, Json
from sgl_eagle3.prompts.request import as_request

# SGLang gives a template a list of parts only if it looks able to take one.
_TAKES_PARTS = re.compile(
    r"image|audio|video|vision"
    r"|\bfor\s+\w+\s+in\s+(message|msg|m)(\.content\b|\[['\"]content['\"]\])"
)
# It also rewrites the types of Python, which many tool schemas use, into those of JSON Schema.
_TYPES = {
    "string": r"str|string|text",
    "integer": r"u?int(\d*|eger)|long",
    "number": r"float\d*|double|number",
    "boolean": r"bool(ean)?",
    "array": r"list(\[.*)?|tuple|set|array",
    "object": r"dict(\[.*)?|map|object",
}
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def installed_sglang() -> str:
    """Its version, or an empty string."""
    try:
        return metadata.version("sglang")
    except metadata.PackageNotFoundError:
        return ""


def template_inputs(
    conversation: Conversation, template: str, sglang: str
) -> tuple[list[Json], Json]:
    """The messages, and the other arguments of `apply_chat_template`."""
    request = as_request(conversation)
    variables = dict(request.get("chat_template_kwargs", {}))
    if effort := request.get("reasoning_effort"):
        switches = dict.fromkeys(("thinking", "enable_thinking"), effort != "none")
        variables = {"reasoning_effort": effort} | switches | variables
    if "tools" in request:
        unset = {"defer_loading": None} if sglang.startswith("0.") else {}  # gone in 1.0
        variables["tools"] = [_tool(tool) | unset for tool in request["tools"]]
    return [_message(message, template) for message in request["messages"]], variables


def _message(message: Json, template: str) -> Json:
    parts = message["content"]
    if isinstance(parts, list) and (message["role"] == "tool" or not _TAKES_PARTS.search(template)):
        message["content"] = " ".join(part["text"] for part in parts)
    if "tool_calls" in message:
        message["tool_calls"] = list(map(_call, message["tool_calls"]))
    return message


def _call(call: Json) -> Json:
    function = call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
    return {"id": call.get("id"), "index": None, "type": "function", "function": function}


def _tool(tool: Json) -> Json:
    always = ("description", "name", "parameters")
    function = {k: v for k, v in tool["function"].items() if v is not None or k in always}
    function.setdefault("description", None)
    function["parameters"] = _schema(function.get("parameters"))
    return {"type": "function", "function": function}


def _schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_schema, schema))
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    for key, value in schema.items():
        if key == "type":
            result[key] = list(map(_type, value)) if isinstance(value, list) else _type(value)
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: _schema(each) for name, each in value.items()}
        elif key in _INNER_SCHEMAS:
            result[key] = _schema(value)
    return result


def _type(name: Any) -> Any:
    spelling = str(name).strip().lower()
    return next((kind for kind, names in _TYPES.items() if re.fullmatch(names, spelling)), name)
