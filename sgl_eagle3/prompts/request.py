"""What a request holds beside its messages, and a chat as a request for an SGLang server."""

from typing import Any

from sgl_eagle3.prompts.messages import (
    Conversation,
    Json,
    Message,
    UnusableRow,
    first_of,
    first_question,
    from_json,
    to_json,
)
from sgl_eagle3.prompts.tools import tool_definitions

TOOL_FIELDS = ("tools", "functions", "available_tools", "tool_definitions")
REQUEST_FIELDS = (
    *TOOL_FIELDS,
    *("tool_choice", "chat_template_kwargs", "enable_thinking", "reasoning_effort"),
)


def request_options(fields: Json, left_out: list[str]) -> Json:
    """Only what changes a prompt's tokens."""
    try:
        tools = tool_definitions(first_of(fields, TOOL_FIELDS), left_out)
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
    sent = {k: v for k, v in message.items() if k not in ("parts", "request", "templated")}
    if "parts" in message:
        sent["content"] = [{"type": "text", "text": text} for text in message["parts"]]
    return sent
