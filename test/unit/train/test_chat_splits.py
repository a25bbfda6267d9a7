"""Which prompts are turns of one chat, from their tokens alone."""

import random

import pytest
import torch

from sgl_eagle3.samples import Sample
from sgl_eagle3.train.corpus import PromptId, first_turns, hold_out, turns_before

SYSTEM, USER, ASSISTANT, NO_THOUGHTS = [*range(100, 300)], [1, 2], [3, 1, 4], [5, 6, 7, 6]


def turns(rng, count, history=SYSTEM, opening=()):
    """`opening` ends each prompt, and is gone from the history."""
    for _ in range(count):
        question, answer = (rng.choices(range(1000, 10**5), k=rng.randint(1, 9)) for _ in "qa")
        history = history + USER + question + ASSISTANT
        yield Sample(torch.tensor([*history, *opening, *answer]), None, len(history) + len(opening))
        history = history + answer


def chats_of(texts):
    return first_turns(texts, turns_before(texts))


def grouped(texts):
    found, chats = {}, chats_of(texts)
    for text in texts:
        found.setdefault(chats[PromptId.of(text)], set()).add(PromptId.of(text))
    return set(map(frozenset, found.values()))


@pytest.mark.parametrize("opening", [(), NO_THOUGHTS], ids=["prefix", "rewritten"])
@pytest.mark.parametrize("shared", ["system", "bare-system", "greeting"])
def test_chats_are_found_whatever_they_share_and_whichever_turns_are_missing(opening, shared):
    rng, history, chats = random.Random(0), SYSTEM, []
    if shared == "bare-system":  # sent by itself, to fill the prefix cache
        chats = [[Sample(torch.tensor([*SYSTEM, 9, 9]), None, len(SYSTEM))]]
    elif shared == "greeting":
        history = [*SYSTEM, *USER, 8, *ASSISTANT, 9, 9]
        prompt = [*history[:-2], *opening]
        chats = [[Sample(torch.tensor([*prompt, 9, 9]), None, len(prompt))]]
    for _ in range(30):
        whole = list(turns(rng, rng.randint(1, 12), history, opening))
        chats.append(rng.sample(whole, rng.randint(1, len(whole))))
    texts = [text for chat in chats for text in chat]
    rng.shuffle(texts)
    assert grouped(texts) == {frozenset(map(PromptId.of, chat)) for chat in chats}


def test_one_long_chat_is_learned_whole_or_is_too_little():
    rng = random.Random(0)
    long, short = list(turns(rng, 110)), [next(turns(rng, 1)) for _ in range(5)]
    assert hold_out(long, chats_of(long))[0] == []
    sides = hold_out(long + short, chats_of(long + short))
    learned, held_out = ({*map(PromptId.of, side)} for side in sides)
    assert learned >= {*map(PromptId.of, long)} and held_out and not held_out & learned
