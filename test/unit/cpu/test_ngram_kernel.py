import random

import pytest
import torch

from sgl_eagle3.drafting.ngram import NgramProposer
from sgl_eagle3.drafting.ngram_drafter import NgramDrafter
from sgl_eagle3_srt.cpu.adaptive.ngram_drafter import CompiledNgramDrafter

VOCABULARY, ROWS = 5, torch.tensor([2, 0])


def random_tree(rng, nodes):
    """Tokens, parents and scores. Siblings differ."""
    tokens, parents, scores = [], [], []
    while len(tokens) < nodes:
        token, parent = rng.randrange(VOCABULARY), rng.randint(0, len(tokens))
        if (token, parent) not in zip(tokens, parents, strict=True):
            scores.append(rng.random() * [1, *scores][parent])
            tokens.append(token), parents.append(parent)
    return tokens, parents, scores


def repetitive_text(rng):
    text = []
    while len(text) < 900:  # the ring holds 256
        start = rng.randint(0, len(text))
        text += text[start : start + rng.randint(0, 40)] + rng.choices(range(VOCABULARY), k=3)
    return torch.tensor(text)


@pytest.mark.parametrize("seed", range(3))
def test_the_kernels_propose_and_learn_what_torch_does(c_kernels, seed):
    rng = random.Random(seed)
    drafters = [
        cls(NgramProposer(3, 100, VOCABULARY, "cpu"), "cpu")
        for cls in (NgramDrafter, CompiledNgramDrafter)
    ]
    texts, lengths = [repetitive_text(rng) for _ in ROWS], torch.tensor([1, 30])
    for drafter in drafters:
        for row, text, length in zip(ROWS, texts, lengths, strict=True):
            drafter.proposer.start(int(row), text[:length].tolist())
    changed = 0
    for _ in range(150):
        nodes, shape = rng.randint(1, 7), rng.choice(["tree", "chain", "off"])
        head = [*map(torch.tensor, zip(*(random_tree(rng, nodes) for _ in ROWS), strict=True))]
        if shape != "off":
            given = head if shape == "tree" else head[:1]
            plain, compiled = (
                getattr(drafter, shape)(ROWS, lengths, *given) for drafter in drafters
            )
            torch.testing.assert_close(compiled, plain)
            assert drafters[1].looked_up.equal(drafters[0].looked_up)
            changed += shape == "chain" and not plain.equal(head[0])
        following = torch.stack([t[n : n + nodes + 1] for t, n in zip(texts, lengths, strict=True)])
        counts = torch.tensor([rng.randint(1, nodes + 1) for _ in ROWS], dtype=torch.int32)
        for drafter in drafters:
            drafter.accept(ROWS, lengths, following.int(), counts)
        lengths = lengths + counts
        torch.testing.assert_close(drafters[1].scorer.counts, drafters[0].scorer.counts)
        assert drafters[1].proposer.after.equal(drafters[0].proposer.after)
    assert changed > 5
