"""From conversations to tokens, through the target's own chat template."""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoTokenizer

from sgl_eagle3.checkpoint.source import CONFIG, Folder, read_json
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.prompts import Conversation, Message
from sgl_eagle3.prompts.messages import Json, first_question
from sgl_eagle3.prompts.template_inputs import template_inputs
from sgl_eagle3.prompts.templated import Separators
from sgl_eagle3.prompts.templated import TemplateRefusal as TemplateRefusal
from sgl_eagle3.samples import Sample, TokenIds

_MARK = "sgl-eagle3-earlier-answer"
_THINK, _THOUGHT = "<think>", "</think>"
_OMISSIONS_NAMED = 10


class Chat:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot load the target's tokenizer: {shown(error)}",
                "give a folder or repository that holds tokenizer.json",
            ) from error
        if not self._tokenizer.chat_template:
            raise UserError("the target has no chat template", "use its instruction-tuned version")
        self.stops = _stop_tokens(folder) | ({self._tokenizer.eos_token_id} - {None})
        self._template = str(self._tokenizer.chat_template)
        # For each omission, the first words of each chat, by its hash: a chat may be read twice.
        self._omitted: defaultdict[str, dict[int, str]] = defaultdict(dict)

    def prompt(self, conversation: Conversation) -> TokenIds:
        """The chat up to the user's first message, ready to be answered."""
        question = first_question(conversation)
        if "templated" in question:
            return self._encode(self._separators.prompt(question["content"]))
        return self._encode(self._ask(_opening(conversation), conversation))

    def follow_up(self, conversation: Conversation) -> TokenIds:
        """The user's first message as a later turn: from an answer's end to the next's start."""
        asked = first_question(conversation)
        if "templated" in asked:
            raise TemplateRefusal("templated text cannot be made a later turn")
        chat = [asked, Message(role="assistant", content=_MARK), asked]
        _, found, turn = self._render(chat, to_answer=True).partition(_MARK)
        if not found:
            raise TemplateRefusal("it leaves out earlier answers")
        return self._encode(turn)

    def given_answers(self, conversation: Conversation) -> Iterator[Sample]:
        """A sample for each of the assistant's turns, and an unanswered one after a last result.

        Templates such as Harmony write a turn differently once it is history, so one text with
        several answers in it would show the head what the server never does.
        """
        question = first_question(conversation)
        if "templated" in question:
            if question["templated"] == "whole":
                yield from self._templated_answers(question["content"])
            return
        first, has_sample = conversation.index(question) + 1, False
        for index in range(first, len(conversation) + 1):
            try:
                sample = self._turn(conversation, index)
            except TemplateRefusal as refusal:
                if not has_sample:
                    raise
                self._omit(f"later turns, of which it says: {refusal}", conversation)
                return
            if sample:
                has_sample = True
                yield sample

    def omissions(self) -> list[str]:
        """So far: a line for each kind of thing that the chats hold and their tokens do not."""
        return [
            f"in {len(chats):,} of the chats, such as '{shown(next(iter(chats.values())))}', "
            f"the chat template leaves out {what}"
            for what, chats in list(self._omitted.items())[:_OMISSIONS_NAMED]
        ]

    def _turn(self, conversation: Conversation, index: int) -> Sample | None:
        history = conversation[:index]
        if index == len(conversation):
            is_waiting = history[-1]["role"] in ("tool", "function")
            return self._sample(self._ask(history, conversation), []) if is_waiting else None
        message = conversation[index]
        if message["role"] != "assistant":
            return None
        asked = self._ask(history, conversation)
        text = _with_reasoning(
            self._answer(history, message, asked), message, asked, self._template
        )
        names = [call["function"]["name"] for call in message.get("tool_calls", [])]
        if names and not any(name in text for name in names):
            self._omit("tool calls, so their turns are not learned", conversation)
            return None
        if any(text.count(name) < names.count(name) for name in names):
            self._omit("all but one of a turn's tool calls", conversation)
        if _first_line(_reasoning(message)) not in text:
            self._omit("the reasoning", conversation)
        answer = self._encode(text)
        ends = [i + 1 for i, token in enumerate(answer) if token in self.stops]
        return self._sample(asked, answer[: max(ends, default=None)])

    def _ask(self, history: Conversation, conversation: Conversation) -> str:
        asked = self._render(history, to_answer=True)
        tools = first_question(history).get("request", {}).get("tools", [])
        if any(tool["function"]["name"] not in asked for tool in tools):
            self._omit("the definitions of tools", conversation)
        last = history[-1]
        # One word, since a template may escape the rest.
        if last["role"] != "user" and max(re.split(r"\W", last["content"]), key=len) not in asked:
            self._omit(f"messages of the role '{shown(last['role'])}'", conversation)
        return asked

    def _answer(self, history: Conversation, message: Message, asked: str) -> str:
        """What the template writes for `message` after `asked`."""
        whole = self._render([*history, message], to_answer=False)
        if not whole.startswith(asked):
            # An answer can change how its history is written, so compare only what follows that.
            marked = history[-1].copy()
            marked["content"] = _MARK
            marked.pop("parts", None)
            history = [*history[:-1], marked]
            before = self._render(history, to_answer=True)
            after = self._render([*history, message], to_answer=False)
            if _MARK in before and _MARK in after:
                asked, whole = before.rpartition(_MARK)[2], after.rpartition(_MARK)[2]
        if whole.startswith(asked):
            return whole.removeprefix(asked)
        shared = re.sub(r"<[^\s<>]*\Z", "", os.path.commonprefix([asked, whole]))
        return whole.removeprefix(shared)

    def _templated_answers(self, text: str) -> Iterator[Sample]:
        stops = [self._tokenizer.decode([token]) for token in self.stops]
        for start, end in self._separators.answers(text, list(filter(None, stops))):
            yield self._sample(text[:start], self._encode(text[start:end]))

    @functools.cached_property
    def _separators(self) -> Separators:
        return Separators.of(functools.partial(self._render, to_answer=True))

    def _sample(self, asked: str, answer: TokenIds) -> Sample:
        prompt = self._encode(asked)  # apart, as they are when served: no token spans the two
        return Sample(torch.tensor(prompt + answer), None, len(prompt))

    def _omit(self, what: str, conversation: Conversation) -> None:
        self._omitted[what][hash(repr(conversation))] = first_question(conversation)["content"][:40]

    def _render(self, conversation: Conversation, to_answer: bool) -> str:
        messages, variables = template_inputs(conversation, self._template)
        if not to_answer and (reasoning := messages[-1].get("reasoning_content")):
            # A server passes history under one name, but templates read an answer under others.
            named = messages[-1] | {"thinking": reasoning, "reasoning": reasoning}
            with contextlib.suppress(TemplateRefusal):
                return self._apply([*messages[:-1], named], variables, to_answer)
        return self._apply(messages, variables, to_answer)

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

    def _encode(self, text: str) -> TokenIds:
        ids: TokenIds = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids


def _reasoning(message: Message) -> str:
    inline, closed, _ = message["content"].partition(_THOUGHT)
    return message.get("reasoning_content", inline.replace(_THINK, "", 1) if closed else "").strip()


def _first_line(text: str) -> str:
    return text.partition("\n")[0].strip()


def _with_reasoning(answer: str, message: Message, asked: str, template: str) -> str:
    """Some models write reasoning between think tags, although their templates never do."""
    if _THOUGHT in answer:
        return answer
    closed = f"{_reasoning(message)}\n{_THOUGHT}\n\n{answer}"
    end = asked.rstrip()
    if end.endswith(_THINK):
        return closed
    is_missing = _first_line(_reasoning(message)) not in answer
    if is_missing and _THOUGHT in template and not end.endswith(_THOUGHT):
        return f"{_THINK}\n{closed}"
    return answer


def _opening(conversation: Conversation) -> Conversation:
    first = next(i for i, message in enumerate(conversation) if message["role"] == "user")
    return conversation[: first + 1]


def _stop_tokens(folder: Path) -> set[int]:
    """From both configs, as SGLang takes them."""
    source, stops = Folder(folder), set()
    for file in source.files() & {CONFIG, "generation_config.json"}:
        ids = read_json(source, file).values.get("eos_token_id")
        stops |= {i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int)}
    return stops
