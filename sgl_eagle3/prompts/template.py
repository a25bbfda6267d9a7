"""A tokenizer's chat template: the text of a prompt, and that of the answer which follows it."""

import contextlib
import os
import re
from typing import Any

from sgl_eagle3.errors import shown
from sgl_eagle3.prompts.messages import Conversation, Json, Message
from sgl_eagle3.prompts.template_inputs import installed_sglang, template_inputs
from sgl_eagle3.prompts.templated import TemplateRefusal

_MARK = "sgl-eagle3-last-message"
_THINK, _THOUGHT = "<think>", "</think>"


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._source = tokenizer, str(tokenizer.chat_template)
        self._sglang = installed_sglang()

    def render(self, conversation: Conversation, to_answer: bool) -> str:
        messages, variables = template_inputs(conversation, self._source, self._sglang)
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
        raise TemplateRefusal(shown(errors[0])) from errors[0]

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
