"""What a head is scored on: a few answers with the states at every layer, and one long chat."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor

from sgl_eagle3.prompts import Conversation, builtin_prompts
from sgl_eagle3.samples import Sample, Teacher, TokenIds, states_of, with_states
from sgl_eagle3.teacher.chat import Chat, Skipped, TemplateRefusal

logger = logging.getLogger(__name__)

MAX_NEW_TOKENS = 128
MAX_PROMPT_TOKENS = 2048
_BATCH_BYTES = 512 << 20  # of hidden states in memory at once

_FEWEST_TURNS = 4
_TURNS_SHARE = 0.5  # of the chat, so that even the first turn comes after a long context
_CHARACTERS_PER_TOKEN = 8  # at most

Turn = tuple[TokenIds, TokenIds]  # the question and its answer


@dataclass(frozen=True)
class Text(Sample):
    layers: Tensor  # [boundaries + 1, length - 1, hidden], the final state last; memory-mapped

    def tapped(self, taps: Sequence[int]) -> Sample:
        states = torch.cat([self.layers[tap] for tap in taps or [-1]], -1)
        return Sample(self.tokens, states, self.prompt_length)


def usable_prompts(
    chat: Chat, conversations: Sequence[Conversation], longest: int, most: int | None = None
) -> list[TokenIds]:
    """Each once, or the two halves would not be independent."""
    found: dict[tuple[int, ...], TokenIds] = {}
    skipped = Skipped()
    for conversation in conversations:
        if len(found) == most:
            break
        try:
            prompt = chat.prompt(conversation)
        except TemplateRefusal as refusal:
            skipped.add(f"the chat template says: {refusal}", conversation)
            continue
        if len(prompt) > longest:
            skipped.add(f"longer than {longest:,} tokens", conversation)
        else:
            found[tuple(prompt)] = prompt
    for line in skipped.lines() + chat.omissions():
        logger.warning("%s", line)
    return list(found.values())


def record(
    teacher: Teacher, prompts: Sequence[TokenIds], boundaries: int, hidden: int, folder: Path
) -> Iterator[Text]:
    longest = max(map(len, prompts)) + MAX_NEW_TOKENS
    at_once = max(1, _BATCH_BYTES // (2 * longest * (boundaries + 1) * hidden))
    for start in range(0, len(prompts), at_once):
        answered = teacher.answer(list(prompts[start : start + at_once]), MAX_NEW_TOKENS)
        for number, sample in enumerate(answered, start):
            if len(sample.answer) > 1:  # the first token is never drafted
                states = states_of(with_states([sample], teacher)[0])
                path = folder / f"{number}.pt"
                torch.save(states.unflatten(1, (-1, hidden)).transpose(0, 1).contiguous(), path)
                layers = torch.load(path, mmap=True, weights_only=True)
                yield Text(sample.tokens, None, sample.prompt_length, layers)


class NoLongChat(Exception):
    """The text is the reason. The rest of the probe's report stands."""


@dataclass(frozen=True)
class LongChat:
    """A document, and then answered prompts as its turns. The target reads it once."""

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
    chat: Chat, conversations: Sequence[Conversation], texts: Sequence[Sample]
) -> Iterator[Turn]:
    answers = {tuple(text.prompt): text.answer for text in texts}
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
