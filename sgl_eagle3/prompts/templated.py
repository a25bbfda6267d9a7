"""Text that a chat template has already written: how to know it, and where its answers are."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Self

from sgl_eagle3.errors import sanitized
from sgl_eagle3.prompts.messages import Conversation, Message

_CONTROL = re.compile(
    r"<[|｜][^\s<>]{1,40}>|</?s>|<bos>|<(start|end)_of_turn>|<turn\|>"
    r"|\[/?(INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|gMASK)\]|\]~!?b[\[\]]"
)
_SPEAKERS = re.compile(r"\b(Assistant|ASSISTANT):|### Response:")
_MARKS = ("sgl-eagle3-question", "sgl-eagle3-answer", "sgl-eagle3-follow-up")


class TemplateRefusal(Exception):
    """The chat template does not take a conversation; the text is its reason."""


def starts_templated(text: str) -> bool:
    return bool(_CONTROL.match(text.lstrip()))


def is_templated(text: str) -> bool:
    """One control token is not enough: a prompt may well ask what it means."""
    return starts_templated(text) and len(_CONTROL.findall(text)) > 1


def is_transcript(text: str) -> bool:
    """For a field that holds whole chats as a rule, a weaker sign will do."""
    return len(_CONTROL.findall(text)) > 1 or bool(_SPEAKERS.search(text))


@dataclass(frozen=True)
class Separators:
    """What the target's template writes between two turns."""

    before_answer: str
    after_answer: str

    @classmethod
    def of(cls, render: Callable[[Conversation], str]) -> Self:
        """`render` writes a chat that is ready to be answered."""
        roles = ("user", "assistant", "user")
        chat = [Message(role=r, content=mark) for r, mark in zip(roles, _MARKS, strict=True)]
        pieces = re.split("|".join(_MARKS), render(chat))
        if len(pieces) != len(_MARKS) + 1:
            raise TemplateRefusal("it leaves out earlier answers")
        _, in_history, after_answer, to_answer = pieces
        # Only one of the two may open the reasoning, and what they share may end within a tag.
        shared = os.path.commonprefix([in_history, to_answer])
        return cls(re.sub(r"<[^<>]*\Z", "", shared) or shared, after_answer)

    def prompt(self, text: str) -> str:
        """Up to the first answer."""
        start, _ = next(self.answers(text, ()))
        return text[:start]

    def answers(self, text: str, stops: Collection[str]) -> Iterator[tuple[int, int]]:
        """The start and end of each. The last is empty if the text waits for an answer."""
        if not self.before_answer or self.before_answer not in text:
            raise TemplateRefusal(
                f"it starts an answer after '{sanitized(self.before_answer)}', "
                "which this templated text lacks; give the chat as messages"
            )
        end = 0
        while (found := text.find(self.before_answer, end)) >= 0:
            start = found + len(self.before_answer)
            ends = [at + len(stop) for stop in stops if (at := text.find(stop, start)) >= 0]
            if (turn := text.find(self.after_answer, start)) >= 0:
                ends.append(turn + self._closing(stops))
            end = min(ends, default=len(text))
            if not ends and _opens_only(text[start:]):
                start = end
            yield start, end

    def _closing(self, stops: Collection[str]) -> int:
        return max((len(stop) for stop in stops if self.after_answer.startswith(stop)), default=0)


def _opens_only(rest: str) -> bool:
    """As `<think>` does, at the end of a logged prompt."""
    return not re.sub(r"<[^\s<>]+>", "", rest).strip()
