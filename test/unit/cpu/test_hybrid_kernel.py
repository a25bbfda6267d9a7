import random

import pytest
import torch

from sgl_eagle3.drafting.hybrid import Hybrid
from sgl_eagle3.drafting.lookup import Lookup
from sgl_eagle3_srt.cpu.kernels.hybrid import CompiledHybrid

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
    twins = [cls(Lookup(3, 100, VOCABULARY, "cpu"), "cpu") for cls in (Hybrid, CompiledHybrid)]
    texts, lengths = [repetitive_text(rng) for _ in ROWS], torch.tensor([1, 30])
    for twin in twins:
        for row, text, length in zip(ROWS, texts, lengths, strict=True):
            twin.lookup.start(int(row), text[:length].tolist())
    changed = 0
    for _ in range(150):
        nodes, shape = rng.randint(1, 7), rng.choice(["tree", "chain", "off"])
        head = [*map(torch.tensor, zip(*(random_tree(rng, nodes) for _ in ROWS), strict=True))]
        if shape != "off":
            given = head if shape == "tree" else head[:1]
            plain, compiled = (getattr(twin, shape)(ROWS, lengths, *given) for twin in twins)
            torch.testing.assert_close(compiled, plain)
            changed += shape == "chain" and not plain.equal(head[0])
        following = torch.stack([t[n : n + nodes + 1] for t, n in zip(texts, lengths, strict=True)])
        counts = torch.tensor([rng.randint(1, nodes + 1) for _ in ROWS], dtype=torch.int32)
        for twin in twins:
            twin.accept(ROWS, lengths, following.int(), counts)
        lengths = lengths + counts
        torch.testing.assert_close(twins[1].merger.counts, twins[0].merger.counts)
        assert twins[1].lookup.after.equal(twins[0].lookup.after)
    assert changed > 5
