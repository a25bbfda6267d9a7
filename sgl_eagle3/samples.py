"""Answered prompts with the target's hidden states, and what gives them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

TokenIds = list[int]

# Is told of new answer tokens as they come, from any thread. False cuts the answers short.
GoOn = Callable[[int], bool]

PASS_TOKENS = 2048
READ_TOKENS = 8192  # whose states are on their way from the target at once
SHORTEST_CUT = 16  # tokens that an answer gets in any case


def to_the_end(_tokens: int) -> bool:
    return True


@dataclass(frozen=True)
class Sample:
    tokens: Tensor  # [length]: the prompt, then the answer
    # [length - 1, (taps + 1) x hidden] in bfloat16: the taps, then the final normed state.
    # None until the target has read the text, and in stretches where texts share them.
    states: Tensor | tuple[Tensor, ...] | None
    prompt_length: int

    @property
    def prompt(self) -> TokenIds:
        ids: TokenIds = self.tokens[: self.prompt_length].tolist()
        return ids

    @property
    def answer(self) -> Tensor:
        return self.tokens[self.prompt_length :]


class Teacher(Protocol):
    def answer(
        self, prompts: list[TokenIds], max_new_tokens: int, go_on: GoOn = to_the_end
    ) -> list[Sample]:
        """Greedy answers, with their states where those cost nothing more."""

    def read(self, texts: list[Tensor]) -> list[Tensor]:
        """The states at every token of each text."""


def with_states(samples: Sequence[Sample], teacher: Teacher | None) -> list[Sample]:
    texts = [sample.tokens[:-1] for sample in samples if sample.states is None]
    states = iter(teacher.read(texts) if teacher and texts else ())
    return [replace(s, states=next(states)) if s.states is None else s for s in samples]


def states_of(sample: Sample) -> Tensor:
    assert sample.states is not None, "the target has not read this text"
    return torch.cat(sample.states) if isinstance(sample.states, tuple) else sample.states


def answer_tokens(samples: Iterable[Sample]) -> int:
    return sum(len(sample.tokens) - sample.prompt_length for sample in samples)


def passes(samples: Iterable[Sample], limit: int = PASS_TOKENS) -> Iterator[list[Sample]]:
    """Groups of at most `limit` tokens. A longer text goes alone."""
    group: list[Sample] = []
    tokens = 0
    for sample in samples:
        if group and tokens + len(sample.tokens) > limit:
            yield group
            group, tokens = [], 0
        group.append(sample)
        tokens += len(sample.tokens)
    if group:
        yield group
