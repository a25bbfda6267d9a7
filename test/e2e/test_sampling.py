"""Sampled output keeps the target's distribution over whole short sequences."""

import collections

import pytest
from scipy.stats import chisquare

from support import eagle, tiny
from support.eagle import CHAIN, GOVERNOR, LOOKUP, SWITCHING, TREE, flags

SAMPLES, LENGTH = 600, 4  # the first token comes from prefill, and three from verification
TEMPERATURE, TOP_K = 0.5, 3


def exact_distribution(target, prompt):
    sequences = {(): 1.0}
    for _ in range(LENGTH):
        longer = {}
        for sequence, chance in sequences.items():
            top = target.logprobs([*prompt, *sequence])[-1].topk(TOP_K)
            shares = (top.values.double() / TEMPERATURE).softmax(0)
            for token, share in zip(top.indices.tolist(), shares.tolist(), strict=True):
                longer[(*sequence, token)] = chance * share
        sequences = longer
    return sequences


def p_value(server, target, repeats=False):
    prompt = target.training_text[0, :10].tolist()  # where the head's drafts are worth verifying
    if repeats:  # lookup then finds the likeliest continuation, which the head drafts too
        prompt = target.training_text[0, :16].tolist() + prompt
    settings = {"temperature": TEMPERATURE, "top_k": TOP_K, "max_new_tokens": LENGTH}
    answers = server.generate(input_ids=[prompt] * SAMPLES, sampling_params=settings)
    assert eagle.accept_length(answers) > 1.1
    counts = collections.Counter(tuple(answer["output_ids"]) for answer in answers)
    exact = exact_distribution(target, prompt)
    assert counts.keys() <= exact.keys()
    common = [sequence for sequence, chance in exact.items() if chance * SAMPLES >= 5]
    observed = [counts[sequence] for sequence in common]
    expected = [exact[sequence] * SAMPLES for sequence in common]
    rest = (SAMPLES - sum(observed), SAMPLES - sum(expected))
    return chisquare([*observed, rest[0]], [*expected, rest[1]]).pvalue


@pytest.mark.parametrize("tree", [CHAIN, TREE], ids=["chain", "tree"])
def test_sampling_is_exact_and_a_biased_verifier_is_caught(launch, target, head, tree):
    with launch(*flags(target, head, tree), *eagle.ADMIN, "--random-seed", 1) as server:
        # Batching varies from run to run, so the bar allows one false alarm in 100,000.
        assert p_value(server, target) > 1e-5
        lenient = {"speculative_accept_threshold_acc": 0.5}
        eagle.post(server, "set_internal_state", server_args=lenient)
        assert p_value(server, target) < 1e-5


@pytest.mark.parametrize(
    "tree", [pytest.param(CHAIN, marks=pytest.mark.slow), TREE], ids=["chain", "tree"]
)
def test_so_it_is_with_lookup_and_the_governor(launch, target, head, tree):
    with launch(*flags(target, head, tree), *LOOKUP, *GOVERNOR, env=SWITCHING) as server:
        assert p_value(server, target, repeats=True) > 1e-5


def test_rejection_sampling_is_exact(launch, target, head_of):
    head = head_of("llama", draft_vocab_size=tiny.VOCAB, token_map="none")
    with launch(*flags(target, head), "--speculative-use-rejection-sampling", *LOOKUP) as server:
        assert not eagle.status(server)["lookup"] and eagle.codes(server) == ["not-steered"]
        assert p_value(server, target) > 1e-5
