"""Random decode steps, which hold a fast form of lookup to the one in torch."""

import random

import torch

from sgl_eagle3.drafting.ngram import NgramProposer
from sgl_eagle3.drafting.ngram_drafter import NgramDrafter
from sgl_eagle3.drafting.tree import Beam

VOCABULARY = 5


def start(proposer, row, text):
    NgramDrafter(proposer, proposer.text.device).start([row], [text])


def repetitive_text(rng, length):
    text = []
    while len(text) < length:
        at = rng.randint(0, len(text))
        text += text[at : at + rng.randint(0, 60)] + rng.choices(range(VOCABULARY), k=3)
    return text


def beam_search(rng, truth, topk, steps, drafts):
    """Tokens, expanded, kept and scores, numbered as by SGLang and ranked as by `draft_ranked`."""
    tokens, scores, expanded, frontier = [], [], [], [-1]
    sureness = rng.choice([0.5, 0.98, 1])  # the last gives ties, and scores of 0
    for depth in range(steps):
        first = len(tokens)
        for parent in frontier:
            guesses = rng.sample(range(VOCABULARY), VOCABULARY)
            if rng.random() < 0.7:
                guesses.sort(key=lambda token: token != truth[depth])
            left = 1 if parent < 0 else scores[parent]
            for token in guesses[:topk]:
                tokens.append(token), scores.append(left * rng.uniform(sureness, 1))
                left -= scores[-1]
        expanded += frontier
        frontier = sorted(range(first, len(tokens)), key=lambda at: -scores[at])[:topk]
    kept = sorted(range(len(tokens)), key=lambda at: -scores[at])[:drafts]
    return [tokens[at] for at in kept], expanded, kept, [scores[at] for at in kept]


def first_columns(rows, device):
    """Of a wider tensor, as a sort's results are."""
    return torch.tensor([[*row, 0] for row in rows], device=device)[:, :-1]


def listed(result):
    if torch.is_tensor(result):
        return result.dtype, result.is_contiguous(), result.tolist()
    return [*map(listed, result)] if isinstance(result, tuple) else result


def assert_drafts_as_torch(cls, sizes, is_tree, device="cpu", requests=3, seed=0, rtol=0):
    """Takes a step for each number of drafts in `sizes`. `rtol` is for the counts alone."""
    rng = random.Random(seed)
    plain, fast = drafters = [
        each(NgramProposer(requests + 1, 100, VOCABULARY, device), device)
        for each in (NgramDrafter, cls)
    ]
    fast.compile(max(sizes), is_tree)
    rows = torch.arange(requests, 0, -1, device=device)
    # The ring holds 256 tokens.
    lengths = [(250, 1, 700)[request % 3] for request in range(requests)]
    texts = [repetitive_text(rng, length + sum(sizes) + len(sizes) + 1) for length in lengths]
    for drafter in drafters:
        drafter.start(rows.tolist(), [text[:at] for text, at in zip(texts, lengths, strict=True)])

    sources = set()
    for drafts in sizes:
        roots = torch.tensor(lengths, device=device) - 1
        truths = [text[at : at + drafts + 1] for text, at in zip(texts, lengths, strict=True)]
        if drafts:
            topk = rng.randint(2, 4) if is_tree else 1
            steps = rng.randint(min(drafts, 2 + drafts // topk**2), drafts)
            searches = [beam_search(rng, truth, topk, steps, drafts) for truth in truths]
            tokens, *beam, scores = (first_columns(x, device) for x in zip(*searches, strict=True))
            if is_tree:
                merged = [d.beam(rows, roots, tokens, Beam(*beam, topk), scores) for d in drafters]
            else:
                merged = [drafter.chain(rows, roots, tokens, scores) for drafter in drafters]
            assert listed(merged[1]) == listed(merged[0]), f"{merged[1]}, not {merged[0]}"
            assert fast.looked_up.equal(plain.looked_up) and fast.costs.equal(plain.costs)
            sources.update(plain.looked_up.flatten().tolist())

        counts = [rng.randint(1, drafts + 1) for _ in truths]
        accepted = [torch.tensor(x, dtype=torch.int32, device=device) for x in (truths, counts)]
        for drafter in drafters:
            drafter.accept(rows, roots, *accepted)
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
        assert fast.scorer.counts.allclose(plain.scorer.counts, rtol=rtol, atol=0)
        assert fast.proposer.text.equal(plain.proposer.text)
        assert fast.proposer.after.equal(plain.proposer.after)
    assert sources == {False, True}
