"""From conversations to tokens, through the target's own chat template."""

import os
from collections.abc import Iterator
from pathlib import Path

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer

from sgl_eagle3.checkpoint.source import CONFIG, Folder, read_json
from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.prompts import Conversation
from sgl_eagle3.samples import Sample, TokenIds

_MARK = "sgl-eagle3-earlier-answer"


class TemplateRefusal(Exception):
    """The chat template does not take a conversation; the text is its reason."""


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

    def prompt(self, conversation: Conversation) -> TokenIds:
        """The chat up to the user's first message, ready to be answered."""
        return self._encode(self._render(_opening(conversation), to_answer=True))

    def follow_up(self, conversation: Conversation) -> TokenIds:
        """The user's first message as a later turn: from an answer's end to the next's start."""
        asked = _opening(conversation)[-1]
        chat: Conversation = [asked, {"role": "assistant", "content": _MARK}, asked]
        _, found, turn = self._render(chat, to_answer=True).partition(_MARK)
        if not found:
            raise TemplateRefusal("it leaves out earlier answers")
        return self._encode(turn)

    def given_answers(self, conversation: Conversation) -> Iterator[Sample]:
        """A sample for each of the assistant's turns.

        Templates such as Harmony write a turn differently once it is history, so one text with
        several answers in it would show the head what the server never does.
        """
        for index, message in enumerate(conversation):
            if index and message["role"] == "assistant":
                asked = self._render(conversation[:index], to_answer=True)
                whole = self._render(conversation[: index + 1], to_answer=False)
                split = len(os.path.commonprefix([asked, whole]))
                # Apart, as they are when served: no token spans the two.
                prompt, answer = self._encode(whole[:split]), self._encode(whole[split:])
                ends = [i + 1 for i, token in enumerate(answer) if token in self.stops]
                answer = answer[: max(ends, default=None)]
                yield Sample(torch.tensor(prompt + answer), None, len(prompt))

    def _render(self, messages: Conversation, to_answer: bool) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=to_answer, tokenize=False
            )
        except TemplateError as error:
            raise TemplateRefusal(shown(error)) from error
        return text

    def _encode(self, text: str) -> TokenIds:
        ids: TokenIds = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return ids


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
