"""One long chat: a document, and then answered prompts as its turns. The target reads it once."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch

from sgl_eagle3.probe.texts import MAX_NEW_TOKENS, Text
from sgl_eagle3.prompts import Conversation, builtin_prompts
from sgl_eagle3.samples import Sample, Teacher, TokenIds
from sgl_eagle3.teacher.chat import Chat, TemplateRefusal

_FEWEST_TURNS = 4
_TURNS_SHARE = 0.5  # of the chat, so that even the first turn comes after a long context
_CHARACTERS_PER_TOKEN = 8  # at most

Turn = tuple[TokenIds, TokenIds]  # the question and its answer


class NoLongChat(Exception):
    """The text is the reason. The rest of the probe's report stands."""


@dataclass(frozen=True)
class LongChat:
    sample: Sample  # its prompt is the document
    answers: list[range]  # for each turn, the drafts of `sample` that guess the turn's answer


def read_long_chat(
    teacher: Teacher,
    chat: Chat,
    conversations: Sequence[Conversation],
    texts: Sequence[Text],
    length: int,
) -> LongChat:
    """The answers are those to the bare prompts: decoding after the document would cost more."""
    room = int(_TURNS_SHARE * length)
    turns = _fitting(_turns(chat, conversations, texts), room)
    if len(turns) < _FEWEST_TURNS:  # the user's prompts are long
        builtin = builtin_prompts()
        answered = teacher.answer(list(map(chat.prompt, builtin)), MAX_NEW_TOKENS)
        turns = _fitting(_turns(chat, builtin, answered), room)
    if len(turns) < _FEWEST_TURNS:
        raise NoLongChat(f"fewer than {_FEWEST_TURNS} answered prompts could be made turns of it")
    document = _document(chat, length - sum(map(_length, turns)))
    rest: TokenIds = []
    answers = []
    for question, answer in turns:
        start = len(rest) + len(question)
        answers.append(range(start, start + len(answer) - 1))
        rest += question + answer
    tokens = torch.tensor(document + rest)
    return LongChat(Sample(tokens, teacher.read([tokens[:-1]])[0], len(document)), answers)


def _turns(
    chat: Chat, conversations: Sequence[Conversation], texts: Collection[Text | Sample]
) -> Iterator[Turn]:
    answers = {
        tuple(text.tokens[: text.prompt_length].tolist()): text.tokens[text.prompt_length :]
        for text in texts
    }
    for conversation in conversations:
        if not answers:
            return
        with contextlib.suppress(TemplateRefusal):
            if (answer := answers.pop(tuple(chat.prompt(conversation)), None)) is not None:
                # The template closes a turn in its own way.
                said = [token for token in answer.tolist() if token not in chat.stops]
                if len(said) > 1:
                    yield chat.follow_up(conversation), said


def _fitting(turns: Iterator[Turn], room: int) -> list[Turn]:
    """Short questions first, since only answers are scored."""
    taken = []
    for turn in sorted(turns, key=lambda turn: len(turn[0])):
        if _length(turn) <= room:
            taken.append(turn)
            room -= _length(turn)
    return taken


def _length(turn: Turn) -> int:
    return sum(map(len, turn))


def _document(chat: Chat, tokens: int) -> TokenIds:
    """Python's language reference: prose and code that every installation holds."""
    text = "\n".join(dict.fromkeys(topics.values()))[: _CHARACTERS_PER_TOKEN * tokens]
    return chat.prompt([{"role": "user", "content": text}])[:tokens]
