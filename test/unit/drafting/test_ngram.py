import random

import pytest
import torch

from sgl_eagle3.drafting.ngram import LONGEST_MATCH, NgramProposer
from support.lookup_steps import start


def ask(lookup, row, length, count=4):
    found = lookup.continuation(torch.tensor([row]), torch.tensor([length]), count)
    return found.tokens[0].tolist(), found.matched.item()


def looked_up(text, count=4, context=512):
    lookup = NgramProposer(2, context, 1 << 20, "cpu")
    start(lookup, 1, text)
    return ask(lookup, 1, len(text), count)


def test_the_longest_match_beats_the_latest():
    assert looked_up([1, 2, 3, 4, 50, 51, 52, 53, 9, 4, 60, 1, 2, 3, 4]) == ([50, 51, 52, 53], 4)


def test_a_loop_goes_on_past_the_end():
    assert looked_up([9, 1, 2, 1, 2, 1], count=5) == ([2, 1, 2, 1, 2], 3)


def test_new_text_matches_nothing():
    assert looked_up([1, 2, 3, 4])[1] == 0


def test_image_placeholders_are_never_drafted():
    assert looked_up([7, 1 << 30, 8, 9, 7]) == ([0, 8, 9, 7], 1)


def test_no_text_reaches_another_request():
    lookup = NgramProposer(2, 512, 100, "cpu")
    for row in (0, 1):
        start(lookup, row, [*range(1, 60)] * 20)
    start(lookup, 1, [5, 6, 7])
    tokens, matched = ask(lookup, 1, 3, count=8)
    assert matched == 0 and set(tokens) <= {5, 6, 7}


@pytest.mark.parametrize("seed", range(5))
def test_appending_in_steps_equals_starting_with_the_whole(seed):
    rng = random.Random(seed)
    text = [rng.randrange(4) for _ in range(300)]
    lookup, length = NgramProposer(3, 512, 100, "cpu"), 5
    start(lookup, 2, text[:length])
    while length < len(text) - 8:
        count = rng.randint(1, 8)
        rejected = [rng.randrange(4) for _ in range(8 - count)]
        step = [2], [length], [text[length : length + count] + rejected], [count]
        lookup.append(*map(torch.tensor, step))
        length += count
        assert ask(lookup, 2, length) == looked_up(text[:length])


def test_a_quotation_is_found_100_000_tokens_back():
    rng = random.Random(0)
    text = [rng.randrange(50_000) for _ in range(100_000)]
    starts = range(100, 2100, 100)
    found = [looked_up(text + text[at - 30 : at], context=1 << 17) for at in starts]
    assert (
        sum(f == (text[at : at + 4], LONGEST_MATCH) for f, at in zip(found, starts, strict=True))
        >= 15  # later text overwrites some of the table, and the next step tries again
    )


def test_256_requests_keep_long_texts():
    assert NgramProposer(257, 1 << 17, 1 << 20, "meta").capacity == 1 << 16


def test_memory_is_bounded_and_a_longer_text_keeps_its_end():
    lookup = NgramProposer(2048, 1 << 20, 1 << 20, "cpu")
    assert lookup.text.nbytes + lookup.after.nbytes <= 384 << 20
    text = [*range(3 * lookup.capacity)]
    start(lookup, 0, text + text[-40:-30])
    assert ask(lookup, 0, len(text) + 10) == (text[-30:-26], 10)
