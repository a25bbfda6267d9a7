"""Tells which prompts are turns of one chat, so that no chat is split."""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar

import numpy as np

from sgl_eagle3.samples import Sample

_T = TypeVar("_T")
_MOST_REWRITTEN = 8  # tokens at a prompt's end, such as <think>, that its history goes without
_MOST_BRANCHES = 8  # beyond which a prompt is an opening that chats share, such as a greeting


class PromptId(NamedTuple):
    length: int
    checksum: int

    @classmethod
    def of(cls, text: Sample) -> "PromptId":
        return cls(text.prompt_length, zlib.crc32(_prompt(text).tobytes()))


def first_turns(
    texts: Sequence[Sample], before: Mapping[PromptId, PromptId]
) -> dict[PromptId, PromptId]:
    """For each prompt, the first of its chat. `before` leads from a turn to an earlier one."""
    prompts, links = set(map(PromptId.of, texts)), {}
    for turn in prompts:
        while turn not in links and before.get(turn, turn) < turn:
            links[turn] = before[turn]
            turn = before[turn]
    branches = Counter(links.values())

    def first(turn: PromptId) -> PromptId:
        while turn in links and branches[links[turn]] <= _MOST_BRANCHES:
            turn = links[turn]
        return turn

    return {turn: first(turn) for turn in prompts}


def by_chat(texts: Sequence[Sample], chats: Mapping[PromptId, PromptId]) -> list[list[Sample]]:
    """Each chat's texts, one for each prompt."""
    found: dict[PromptId, dict[PromptId, Sample]] = {}
    for text in texts:
        turn = PromptId.of(text)
        found.setdefault(chats[turn], {})[turn] = text
    return [list(turns.values()) for turns in found.values()]


def in_turn(groups: Iterable[Sequence[_T]]) -> list[_T]:
    """The first of each, and then the second: however few are taken, they come from many groups."""
    return [item for item in chain(*zip_longest(*groups)) if item is not None]


def turns_before(texts: Sequence[Sample]) -> dict[PromptId, PromptId]:
    """From tokens alone: a later turn begins with the whole prompt of an earlier one.

    It may lack that one's last tokens, if it ends in them itself: they open an answer.
    """
    prompts = {PromptId.of(text): _prompt(text) for text in texts}
    longest = max((turn.length for turn in prompts), default=0)
    weights = np.random.default_rng(0).integers(2**63, size=longest)
    before = {}
    turns: dict[int, dict[bytes, PromptId]] = {}  # by the hash of what stays, and by their end
    for turn, tokens in sorted(prompts.items(), key=lambda item: item[0]):
        starts = np.cumsum((tokens + 1) * weights[: len(tokens)]).tolist()  # of each prefix
        cuts = range(1, min(_MOST_REWRITTEN + 1, len(tokens)))
        ends = [b"", *(tokens[-cut - 1 :].tobytes() for cut in cuts)]
        begun = [turns[start] for start in starts if start in turns]
        if earlier := [found[end] for found in begun for end in ends if end in found]:
            before[turn] = max(earlier)
        for start, end in zip(reversed(starts), ends, strict=False):
            turns.setdefault(start, {})[end] = turn
    return before


def _prompt(text: Sample) -> np.ndarray:
    return text.tokens[: text.prompt_length].numpy()
