"""From conversations to tokens, through the target's own chat template."""

import contextlib
import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from sgl_eagle3.checkpoint.source import CONFIG, Folder, read_json
from sgl_eagle3.errors import UserError, first_few, sanitized
from sgl_eagle3.prompts import Conversation, Message
from sgl_eagle3.prompts.messages import first_question
from sgl_eagle3.prompts.template import Template, lacks_reasoning
from sgl_eagle3.prompts.templated import Separators
from sgl_eagle3.prompts.templated import TemplateRefusal as TemplateRefusal
from sgl_eagle3.samples import Sample, TokenIds
from sgl_eagle3.servers.flags import flag_values, local_target

# The launch flags that turn a chat into other tokens. They need no server.
CHAT_FLAGS = (
    "--chat-template",
    "--hf-chat-template-name",
    "--default-chat-template-kwargs",
    "--tokenizer-path",
)
_MARK = "sgl-eagle3-earlier-answer"
_OMISSIONS_NAMED, _REASONS_NAMED = 10, 5


class Skipped:
    """The texts that a command has passed over, by the reason."""

    def __init__(self) -> None:
        self._openings: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, reason: str, conversation: Conversation) -> None:
        self._openings[reason].append(first_question(conversation)["content"][:40])

    def lines(self) -> list[str]:
        reasons = list(self._openings.items())
        lines = [
            f"skipped {len(openings):,}, such as '{sanitized(openings[0])}': {reason}"
            for reason, openings in reasons[:_REASONS_NAMED]
        ]
        if others := sum(len(openings) for _, openings in reasons[_REASONS_NAMED:]):
            lines.append(f"skipped {others:,} more, for other reasons")
        return lines


class Chat:
    def __init__(self, folder: Path, launch_flags: Sequence[str] = ()) -> None:
        file, name, variables, other = _chat_options(launch_flags)
        source = local_target(other, launch_flags) if other else folder
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot load the target's tokenizer: {sanitized(error)}",
                "give a folder or repository that holds tokenizer.json",
            ) from error
        template = _read_template(file) if file else _own_template(tokenizer.chat_template, name)
        defaults = _template_variables(variables or "{}")
        tokenizer.chat_template = template
        # A request's own variables win over these.
        tokenizer.apply_chat_template = functools.partial(tokenizer.apply_chat_template, **defaults)
        self._tokenizer = tokenizer
        # What the flags make of it, for the name of a run: a path says nothing of a file's text.
        is_changed = any((file, name, variables, other))
        self.overrides = (template, defaults, other) if is_changed else None
        self.stops = _stop_tokens(folder) | ({self._tokenizer.eos_token_id} - {None})
        self._template = Template(self._tokenizer)
        # For each omission, the first words of each chat, by its hash: a chat may be read twice.
        self._omitted: defaultdict[str, dict[int, str]] = defaultdict(dict)

    def prompt(self, conversation: Conversation) -> TokenIds:
        """The chat up to the user's first message, ready to be answered."""
        question = first_question(conversation)
        if "tokens" in question:
            return question["tokens"].prompt.tolist()
        if "templated" in question:
            return self._encode(self._separators.prompt(question["content"]))
        return self._encode(self._ask(_opening(conversation), conversation))

    def follow_up(self, conversation: Conversation) -> TokenIds:
        """The user's first message as a later turn: from an answer's end to the next's start."""
        asked = first_question(conversation)
        if asked.keys() & {"templated", "tokens"}:
            raise TemplateRefusal("templated text cannot be made a later turn")
        chat = [asked, Message(role="assistant", content=_MARK), asked]
        _, found, turn = self._template.render(chat, to_answer=True).partition(_MARK)
        if not found:
            raise TemplateRefusal("it leaves out earlier answers")
        return self._encode(turn)

    def given_answers(self, conversation: Conversation) -> Iterator[Sample]:
        """A sample for each of the assistant's turns, and an unanswered one after a last result.

        Templates such as Harmony write a turn differently once it is history, so one text with
        several answers in it would show the head what the server never does.
        """
        question = first_question(conversation)
        if tokens := question.get("tokens"):
            yield Sample(torch.tensor([*tokens.prompt, *tokens.answer]), None, len(tokens.prompt))
            return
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
        lines = [
            f"in {len(chats):,} of the chats, such as '{sanitized(next(iter(chats.values())))}', "
            f"the chat template leaves out {what}"
            for what, chats in self._omitted.items()
        ]
        return first_few(lines, _OMISSIONS_NAMED, "more kinds of thing")

    def _turn(self, conversation: Conversation, index: int) -> Sample | None:
        history = conversation[:index]
        if index == len(conversation):
            is_waiting = history[-1]["role"] in ("tool", "function")
            return self._sample(self._ask(history, conversation), []) if is_waiting else None
        message = conversation[index]
        if message["role"] != "assistant":
            return None
        asked = self._ask(history, conversation)
        text = self._template.answer(history, message, asked)
        names = [call["function"]["name"] for call in message.get("tool_calls", [])]
        if names and not any(name in text for name in names):
            self._omit("tool calls, so their turns are not learned", conversation)
            return None
        if any(text.count(name) < names.count(name) for name in names):
            self._omit("all but one of a turn's tool calls", conversation)
        if lacks_reasoning(text, message):
            self._omit("the reasoning", conversation)
        answer = self._encode(text)
        ends = [i + 1 for i, token in enumerate(answer) if token in self.stops]
        return self._sample(asked, answer[: max(ends, default=None)])

    def _ask(self, history: Conversation, conversation: Conversation) -> str:
        asked = self._template.render(history, to_answer=True)
        tools = first_question(history).get("request", {}).get("tools", [])
        if any(tool["function"]["name"] not in asked for tool in tools):
            self._omit("the definitions of tools", conversation)
        last = history[-1]
        # One word, since a template may escape the rest.
        if last["role"] != "user" and max(re.split(r"\W", last["content"]), key=len) not in asked:
            self._omit(f"messages of the role '{sanitized(last['role'])}'", conversation)
        return asked

    def _templated_answers(self, text: str) -> Iterator[Sample]:
        stops = [self._tokenizer.decode([token]) for token in self.stops]
        for start, end in self._separators.answers(text, list(filter(None, stops))):
            yield self._sample(text[:start], self._encode(text[start:end]))

    @functools.cached_property
    def _separators(self) -> Separators:
        return Separators.of(functools.partial(self._template.render, to_answer=True))

    def _sample(self, asked: str, answer: TokenIds) -> Sample:
        prompt = self._encode(asked)  # apart, as they are when served: no token spans the two
        return Sample(torch.tensor(prompt + answer), None, len(prompt))

    def _omit(self, what: str, conversation: Conversation) -> None:
        self._omitted[what][hash(repr(conversation))] = first_question(conversation)["content"][:40]

    def _encode(self, text: str) -> TokenIds:
        ids: TokenIds = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids


def flags_for_a_server(launch_flags: Sequence[str]) -> list[str]:
    """The names of those that only SGLang can apply."""
    return [name for name in flag_values(launch_flags) if name not in CHAT_FLAGS]


def _chat_options(launch_flags: Sequence[str]) -> list[str | None]:
    given = flag_values(launch_flags)
    for name in CHAT_FLAGS:
        if name in given and len(given[name]) != 1:
            raise UserError(f"{name} takes one value", "put it in quotes if it holds spaces")
    return [given[name][0] if name in given else None for name in CHAT_FLAGS]


def _read_template(file: str) -> str:
    remedy = "give a Jinja file that ends in .jinja"
    if not file.endswith(".jinja"):
        cause = (
            f"--chat-template {sanitized(file)} cannot be applied outside SGLang's chat endpoint"
        )
        raise UserError(cause, remedy)
    try:
        text = Path(file).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read --chat-template: {sanitized(error)}", remedy) from None
    return text.strip("\n").replace("\\n", "\n")  # as SGLang does


def _own_template(found: str | dict[str, str] | None, name: str | None) -> str:
    if not found:
        remedy = "use its instruction-tuned version, or give --chat-template"
        raise UserError("the target has no chat template", remedy)
    if isinstance(found, str):
        return found
    if name and name not in found:
        cause = f"the target has no chat template named {sanitized(name)}"
        raise UserError(cause, f"give --hf-chat-template-name one of {sanitized(', '.join(found))}")
    return found[name or next(iter(found))]


def _template_variables(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(variables := json.loads(text), dict):
            return variables
    cause = "--default-chat-template-kwargs is not a JSON object"
    raise UserError(cause, """write it as '{"enable_thinking": false}'""")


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
