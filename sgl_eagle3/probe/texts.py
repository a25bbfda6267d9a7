"""The target's answers to a few prompts, with the hidden states at every layer, kept on disk."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from sgl_eagle3.prompts import Conversation
from sgl_eagle3.samples import Sample, Teacher, TokenIds, states_of, with_states
from sgl_eagle3.teacher.chat import Chat, Skipped, TemplateRefusal

logger = logging.getLogger(__name__)

MAX_NEW_TOKENS = 128
MAX_PROMPT_TOKENS = 2048
_BATCH_BYTES = 512 << 20  # of hidden states in memory at once


@dataclass(frozen=True)
class Text:
    tokens: Tensor
    prompt_length: int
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
                yield Text(sample.tokens, sample.prompt_length, layers)
