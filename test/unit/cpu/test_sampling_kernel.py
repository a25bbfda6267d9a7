"""Drawn tokens against the distribution that sorting gives."""

import pytest
import torch
from scipy.stats import chisquare

from sgl_eagle3_srt.cpu.kernels.rowwise import Filters, sample

VOCAB, DRAWS, ALL = 700, 10_000, 1 << 30


def filters(top_k=ALL, top_p=1.0, min_p=0.0):
    return Filters(torch.tensor([top_k]).int(), torch.tensor([top_p]), torch.tensor([min_p]))


def drawn(scores, chosen, temperature=None, draws=DRAWS):
    rows = torch.zeros(draws, dtype=torch.long)
    return sample(scores[None], rows, chosen, temperature and torch.tensor([temperature]))


@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"),
    [(ALL, 1.0, 0.0), (5, 1.0, 0.0), (ALL, 0.7, 0.0), (ALL, 1.0, 0.1), (30, 0.4, 0.01)],
)
def test_tokens_follow_the_filtered_distribution(c_kernels, from_logits, top_k, top_p, min_p):
    logits = torch.randn(VOCAB).index_fill_(0, torch.arange(256, 512), -torch.inf)
    logits[-1] = 2.5  # in the last block, which is not full
    probs = (logits / 0.7).softmax(0)
    ranked, order = probs.double().sort(descending=True)
    kept = (ranked.cumsum(0) - ranked <= top_p) & (ranked >= min_p * ranked[0]) & (ranked > 0)
    kept[top_k:] = False
    chosen = filters(top_k, top_p, min_p)
    tokens = drawn(logits, chosen, 0.7) if from_logits else drawn(probs, chosen)
    counts = tokens.bincount(minlength=VOCAB)[order]
    assert not counts[~kept].any()
    expected = DRAWS * ranked[kept] / ranked[kept].sum()
    bins = torch.arange(len(expected)).clamp(max=60)
    assert chisquare(bins.bincount(counts[kept].double()), bins.bincount(expected)).pvalue > 1e-5


def test_each_request_has_its_own_settings_and_argmax_takes_the_first_of_equals(c_kernels):
    logits = torch.zeros(4, VOCAB).index_fill_(1, torch.tensor([333, 699]), 1.0)
    both = Filters(*map(torch.cat, zip(filters(top_k=1), filters(top_k=2), strict=True)))
    tokens = sample(
        logits, torch.tensor([1, 2] * 50), both, torch.ones(2), torch.tensor([0, 1] * 50)
    )
    assert (set(tokens[::2].tolist()), set(tokens[1::2].tolist())) == ({333}, {333, 699})


def test_the_seed_is_torchs(c_kernels):
    def tokens(seed):
        torch.manual_seed(seed)
        return [drawn(torch.zeros(VOCAB), filters(), 1.0, 8).tolist() for _ in range(2)]

    assert tokens(1) == tokens(1) != tokens(2) and tokens(1)[0] != tokens(1)[1]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("top_k", [1, 3])
def test_logits_that_are_no_numbers_still_give_a_token(c_kernels, value, top_k):
    for logits in (
        torch.full([VOCAB], value),
        torch.randn(VOCAB).index_fill(0, torch.tensor(9), value),
    ):
        assert set(drawn(logits, filters(top_k, 0.9), 1.0, 20).tolist()) <= set(range(VOCAB))
