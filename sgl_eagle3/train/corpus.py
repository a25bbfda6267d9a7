"""Chooses the texts to learn from and those to hold out, so that no chat is split."""

import itertools
import random
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from sgl_eagle3.model.acceptance import FEWEST_CHATS
from sgl_eagle3.prompts import Conversation
from sgl_eagle3.prompts.recorded import tokens_of
from sgl_eagle3.samples import Sample
from sgl_eagle3.teacher.chat import Chat, Skipped, TemplateRefusal
from sgl_eagle3.train.settings import Settings
from sgl_eagle3.train.storage import read_shard

_T = TypeVar("_T")
_MOST_REWRITTEN = 8  # tokens at a prompt's end, such as <think>, that its history goes without
_MOST_BRANCHES = 8  # beyond which a prompt is an opening that chats share, such as a greeting
_HELD_OUT_TEXTS, _HELD_OUT_TOKENS = 64, 32_000
_REPEATS = {
    True: "the same turn as in an earlier row",
    False: "the same as an earlier prompt; later turns count only with --keep-answers",
}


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
    return [item for row in itertools.zip_longest(*groups) for item in row if item is not None]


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


def mix(files: Sequence[Sequence[_T]], seed: int) -> list[_T]:
    """Takes from each file in turn, so that a large one does not drown the others."""
    rng = random.Random(seed)
    return in_turn(rng.sample(rows, len(rows)) for rows in files)


class UsableTexts:
    """The texts that fit the limits. One without an answer is for the target to answer."""

    def __init__(self, chats: Sequence[Conversation], chat: Chat, settings: Settings) -> None:
        self._conversations, self._chat, self._settings = chats, chat, settings
        self._skipped = Skipped()
        self.turn_before: dict[PromptId, PromptId] = {}
        self.has_recorded = any(map(tokens_of, chats))

    def __iter__(self) -> Iterator[Sample]:
        settings, seen = self._settings, set[int]()
        limit = settings.max_prompt_tokens
        for turns in self._conversations:
            try:
                found = list(self._chat.given_answers(turns))
                found = found or [unanswered(self._chat.prompt(turns))]
            except TemplateRefusal as refusal:
                self._skipped.add(f"the chat template says: {refusal}", turns)
                continue
            for earlier, later in itertools.pairwise(map(PromptId.of, found)):
                self.turn_before.setdefault(later, earlier)
            for text in found:
                tokens = text.tokens[: full_length(text, settings)]
                key = hash((text.prompt_length, *tokens.tolist()))
                if text.prompt_length > limit:
                    self._skipped.add(f"longer than --max-prompt-tokens {limit}", turns)
                elif key in seen and settings.skips_repeats:
                    # In a log of requests, each row holds all earlier turns of its chat again.
                    self._skipped.add(_REPEATS[settings.keep_answers or self.has_recorded], turns)
                else:
                    seen.add(key)
                    yield replace(text, tokens=tokens)

    def skipped(self) -> list[str]:
        return self._skipped.lines() + self._chat.omissions()


def unanswered(prompt: list[int]) -> Sample:
    return Sample(torch.tensor(prompt), None, len(prompt))


def full_length(text: Sample, settings: Settings) -> int:
    return text.prompt_length + settings.max_new_tokens


def read_usable(shards: Iterable[Path]) -> list[Sample]:
    """The target itself writes an answer's first token, so a head learns from the second on."""
    return [sample for shard in shards for sample in read_shard(shard) if len(sample.answer) > 1]


def hold_out(
    samples: Sequence[Sample],
    chats: Mapping[PromptId, PromptId] | None = None,
    fewest: int = FEWEST_CHATS,
) -> tuple[list[Sample], list[Sample]]:
    """Those to learn from, and about a tenth to measure on. No chat is in both.

    Long texts take long to measure, so fewer are held out, down to one each of `fewest` chats.
    """
    samples = random.Random(0).sample(samples, len(samples))
    chats = chats or first_turns(samples, {})
    found = by_chat(samples, chats)
    most = min(_HELD_OUT_TEXTS, 1 + sum(map(len, found)) // 10)
    fewest = min(fewest, 1 + len(found) // 10)
    found.sort(key=lambda turns: max(most, len(turns)))  # a long chat is worth more when learned
    held: list[list[Sample]] = []
    for turns in found:
        if len(held) >= fewest and (len(turns) > most or _is_enough(in_turn(held), most)):
            break
        held.append(turns)
    measured = in_turn(held)
    while len(measured) > len(held) and _is_enough(measured[:-1], most):
        measured.pop()
    kept_apart = {chats[PromptId.of(text)] for text in measured}
    return [text for text in samples if chats[PromptId.of(text)] not in kept_apart], measured


def _is_enough(held_out: list[Sample], most: int) -> bool:
    return len(held_out) >= most or sum(len(text.tokens) for text in held_out) >= _HELD_OUT_TOKENS
