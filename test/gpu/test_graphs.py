"""Capture and replay of the head at published heads' widths, and of lookup."""

import pytest
import torch
from torch.testing import assert_close

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.drafting.ngram import NgramProposer
from sgl_eagle3.drafting.scoring import CandidateScorer
from sgl_eagle3.drafting.tree import Trees
from sgl_eagle3.model import Head, UnrolledAttention
from support.lookup_steps import start

# The target's width; and the head's width, MLP width, attention heads and head size.
WIDTHS = {"Llama-3.3-70B": (8192, 6144, 16384, 48, 128), "gpt-oss": (2880, 2880, 17280, 64, 64)}
TOKENS = 128


@pytest.mark.parametrize("name", WIDTHS)
@torch.no_grad()
def test_a_replayed_head_drafts_from_new_inputs(device, graphed, name):
    *widths, heads, head_dim = WIDTHS[name]
    target_hidden, hidden, inner = (width // (1 if device == "cuda" else 32) for width in widths)
    plan = Plan(
        hidden_size=hidden,
        intermediate_size=inner,
        heads=heads,
        kv_heads=8,
        head_dim=head_dim,
        vocab_size=32_000,
        draft_vocab_size=32_000,
        target_hidden_size=target_hidden,
        target_layers=36,
        taps=(2, 18, 33),
        max_positions=TOKENS + 3,
    )
    torch.manual_seed(0)
    head = Head(plan).to(device)
    taps, embedded = (torch.zeros(TOKENS, width, device=device) for width in (plan.fc_in, hidden))
    positions = torch.arange(TOKENS, device=device)

    def draft():
        state, attend = head.project(taps), UnrolledAttention([TOKENS], [TOKENS])
        for step in range(3):
            output, state = head(state, embedded, positions + step, attend)
        return output

    output, replay = graphed(draft)
    for _ in range(2):
        taps.normal_(), embedded.normal_()
        replay()
        assert_close(output, draft(), atol=1e-4, rtol=1e-3)


def test_lookup_and_its_merge_never_read_the_device(device, graphed):
    lookup, merger = NgramProposer(2, 512, 1000, device), CandidateScorer(device)
    rows, lengths = torch.tensor([[1], [80]], device=device)
    head = Trees.chains(torch.tensor([[900, 901, 902]], device=device))
    doubtful = torch.full((1, 3), 0.05, device=device)

    def merged():
        found = lookup.continuation(rows, lengths, 3)
        return merger.best_tree(merger.candidates(head, doubtful, found))[0].tokens

    tokens, replay = graphed(merged)
    for first in (100, 300):
        start(lookup, 1, [*range(first, first + 50), *range(first, first + 30)])
        replay()
        assert tokens.tolist() == [[first + 30, first + 31, first + 32]]
