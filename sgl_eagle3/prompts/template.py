"""A tokenizer's chat template, fed as SGLang feeds it: the text of a prompt and of its answer."""

import contextlib
import json
import os
import re
from importlib import metadata
from typing import Any

from sgl_eagle3.errors import sanitized
from sgl_eagle3.prompts.messages import Conversation, Json, Message, as_request
from sgl_eagle3.prompts.templated import TemplateRefusal

_MARK = "sgl-eagle3-last-message"
_THINK, _THOUGHT = "<think>", "</think>"

# SGLang gives a template a list of parts only if it looks able to take one.
_TAKES_PARTS = re.compile(
    r"image|audio|video|vision"
    r"|\bfor\s+\w+\s+in\s+(message|msg|m)(\.content\b|\[['\"]content['\"]\])"
)
# It also rewrites the types of Python, which many tool schemas use, into those of JSON Schema.
# Unlike SGLang, we leave the names of databases' types, such as varchar.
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


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._source = tokenizer, str(tokenizer.chat_template)
        self._sglang = ""  # its version, if it is installed
        with contextlib.suppress(metadata.PackageNotFoundError):
            self._sglang = metadata.version("sglang")

    def render(self, conversation: Conversation, to_answer: bool) -> str:
        messages, variables = _template_inputs(conversation, self._source, self._sglang)
        if not to_answer and (reasoning := messages[-1].get("reasoning_content")):
            # A server passes history under one name, but templates read an answer under others.
            named = messages[-1] | {"thinking": reasoning, "reasoning": reasoning}
            with contextlib.suppress(TemplateRefusal):
                return self._apply([*messages[:-1], named], variables, to_answer)
        return self._apply(messages, variables, to_answer)

    def answer(self, history: Conversation, message: Message, asked: str) -> str:
        """What a model writes to say `message`, after `history` was rendered as `asked`."""
        return _with_reasoning(self._written(history, message, asked), message, asked, self._source)

    def _apply(self, messages: list[Json], variables: Json, to_answer: bool) -> str:
        attempts = [variables]
        if tools := variables.get("tools"):  # as SGLang does, for templates that want them bare
            attempts.append(variables | {"tools": [tool["function"] for tool in tools]})
        errors = []
        for attempt in attempts:
            try:
                text: str = self._tokenizer.apply_chat_template(
                    messages, add_generation_prompt=to_answer, tokenize=False, **attempt
                )
                return text
            except Exception as error:  # a template fails with whatever its operators raise
                errors.append(error)
        raise TemplateRefusal(sanitized(errors[0])) from errors[0]

    def _written(self, history: Conversation, message: Message, asked: str) -> str:
        whole = self.render([*history, message], to_answer=False)
        if not whole.startswith(asked):
            # An answer can change how its history is written, so compare only what follows that.
            marked = history[-1].copy()
            marked["content"] = _MARK
            marked.pop("parts", None)
            history = [*history[:-1], marked]
            before = self.render(history, to_answer=True)
            after = self.render([*history, message], to_answer=False)
            if _MARK in before and _MARK in after:
                asked, whole = before.rpartition(_MARK)[2], after.rpartition(_MARK)[2]
        if whole.startswith(asked):
            return whole.removeprefix(asked)
        shared = re.sub(r"<[^\s<>]*\Z", "", os.path.commonprefix([asked, whole]))
        return whole.removeprefix(shared)


def _reasoning(message: Message) -> str:
    inline, closed, _ = message["content"].partition(_THOUGHT)
    return message.get("reasoning_content", inline.replace(_THINK, "", 1) if closed else "").strip()


def lacks_reasoning(answer: str, message: Message) -> bool:
    return _reasoning(message).partition("\n")[0].strip() not in answer


def _with_reasoning(answer: str, message: Message, asked: str, template: str) -> str:
    """Some models write reasoning between think tags, although their templates never do."""
    if _THOUGHT in answer:
        return answer
    closed = f"{_reasoning(message)}\n{_THOUGHT}\n\n{answer}"
    end = asked.rstrip()
    if end.endswith(_THINK):
        return closed
    is_missing = lacks_reasoning(answer, message)
    if is_missing and _THOUGHT in template and not end.endswith(_THOUGHT):
        return f"{_THINK}\n{closed}"
    return answer


def _template_inputs(
    conversation: Conversation, template: str, sglang: str
) -> tuple[list[Json], Json]:
    """The messages and other arguments of `apply_chat_template`, as SGLang has them, nulls too."""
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
