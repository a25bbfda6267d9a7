"""Sampled output keeps the target's distribution over whole short sequences."""

import collections

import pytest
from scipy.stats import chisquare

from support import eagle, tiny
from support.eagle import CHAIN, GOVERNOR, LOOKUP, SWITCHING, TREE, flags

SAMPLES, LENGTH = 600, 4  # the first token comes from prefill, and three from verification
TEMPERATURE, TOP_K = 0.5, 3


def exact_distribution(target, prompt, top_p=1.0, min_p=0.0):
    """Each filter judges the whole distribution, and a token must pass all three."""
    sequences = {(): 1.0}
    for _ in range(LENGTH):
        longer = {}
        for sequence, chance in sequences.items():
            logprobs = target.logprobs([*prompt, *sequence])[-1].double()
            probs, tokens = (logprobs / TEMPERATURE).softmax(0).topk(TOP_K)
            kept = (probs.cumsum(0) - probs <= top_p) & (probs >= min_p * probs[0])
            shares = probs[kept] / probs[kept].sum()
            for token, share in zip(tokens[kept].tolist(), shares.tolist(), strict=True):
                longer[(*sequence, token)] = chance * share
        sequences = longer
    return sequences


def p_value(server, target, repeats=False, return_logprob=False, drafts=True, **filters):
    prompt = target.training_text[0, :10].tolist()  # where the head's drafts are worth verifying
    if repeats:  # lookup then finds the likeliest continuation, which the head drafts too
        prompt = target.training_text[0, :16].tolist() + prompt
    settings = {"temperature": TEMPERATURE, "top_k": TOP_K, "max_new_tokens": LENGTH}
    answers = server.generate(
        input_ids=[prompt] * SAMPLES,
        sampling_params=settings | filters,
        return_logprob=return_logprob,
    )
    assert eagle.accept_length(answers) > 1.1 if drafts else eagle.accept_length(answers) == 1
    counts = collections.Counter(tuple(answer["output_ids"]) for answer in answers)
    exact = exact_distribution(target, prompt, **filters)
    assert counts.keys() <= exact.keys()
    common = [sequence for sequence, chance in exact.items() if chance * SAMPLES >= 5]
    observed = [counts[sequence] for sequence in common]
    expected = [exact[sequence] * SAMPLES for sequence in common]
    rest = (SAMPLES - sum(observed), SAMPLES - sum(expected))
    if len(common) == len(exact):
        return chisquare(observed, expected).pvalue
    return chisquare([*observed, rest[0]], [*expected, rest[1]]).pvalue


@pytest.mark.parametrize(
    "tree", [pytest.param(CHAIN, marks=pytest.mark.slow), TREE], ids=["chain", "tree"]
)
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
    in_graphs = ("--cuda-graph-bs-decode", 1, 16, 32, "--max-running-requests", 32)
    with launch(*flags(target, head, tree, in_graphs), *LOOKUP, *GOVERNOR, env=SWITCHING) as server:
        assert p_value(server, target, repeats=True, top_p=0.9, min_p=0.05) > 1e-5
        assert eagle.status(server)["direct_steps"] > SAMPLES / 32
        taken = eagle.status(server)["direct_steps"]
        assert p_value(server, target, repeats=True, return_logprob=True) > 1e-5
        assert eagle.status(server)["direct_steps"] == taken


@pytest.mark.both_versions
def test_top_k_top_p_and_min_p_apply_together(launch, target, head):
    with launch(*flags(target, head, TREE)) as server:
        assert p_value(server, target, top_p=0.8, min_p=0.15) > 1e-5


@pytest.mark.slow
@pytest.mark.both_versions
def test_where_verification_is_greedy_only_greedy_requests_take_drafts(launch, target, head):
    env = {"TEST_GREEDY_VERIFY": "1", "TEST_OVERLAP": "1"}
    with launch(*flags(target, head, TREE), env=env) as server:
        assert p_value(server, target, drafts=False, top_p=0.9, min_p=0.05) > 1e-5
        prompt = target.training_text[0, :10].tolist()
        settings = [{"temperature": each, "max_new_tokens": 24} for each in (0, 1)]
        greedy, sampled = server.generate(
            input_ids=[prompt] * 2, sampling_params=settings, return_logprob=True
        )
    eagle.assert_is_targets(target, prompt, greedy)
    assert eagle.accept_length([greedy]) > eagle.accept_length([sampled]) == 1
    tokens = sampled["output_ids"]
    rows = target.logprobs(prompt + tokens)[len(prompt) - 1 : -1]
    expected = [row[token].item() for row, token in zip(rows, tokens, strict=True)]
    reported = [entry[0] for entry in sampled["meta_info"]["output_token_logprobs"]]
    assert reported == pytest.approx(expected, abs=1e-4)


@pytest.mark.both_versions
def test_a_seed_repeats_alone_and_among_other_requests(launch, target, head):
    def answers(seeds, prompts):
        settings = [{"sampling_seed": seed, "max_new_tokens": 32, "top_k": 8} for seed in seeds]
        return server.generate(input_ids=prompts, sampling_params=settings, return_logprob=True)

    def outputs(answers):
        return [answer["meta_info"]["output_token_logprobs"] for answer in answers]

    defaults = {"SGL_EAGLE3_LOOKUP": "", "SGL_EAGLE3_GOVERNOR": ""}
    prompt, others = tiny.prompts(12)[0], tiny.prompts(5, 40, 21, 9, seed=1)
    command = (*flags(target, head, TREE), "--enable-deterministic-inference")
    with launch(*command, env=defaults) as server:
        alone = [answers([seed], [prompt])[0] for seed in (1, 2, 1)]
        together = answers([1, 2, 3, 4, 5, 6], [prompt, prompt, *others])
        assert eagle.status(server)["mode"] == "graph" and eagle.codes(server) == []
    first, second, again = outputs(alone)
    assert first == again != second
    assert outputs(together)[:2] == [first, second]  # to the last bit of each log-probability
    assert eagle.accept_length(together) > 1.1


def test_rejection_sampling_is_exact(launch, target, head_of):
    head = head_of("llama", draft_vocab_size=tiny.VOCAB, token_map="none")
    with launch(*flags(target, head), "--speculative-use-rejection-sampling", *LOOKUP) as server:
        assert not eagle.status(server)["lookup"] and eagle.codes(server) == ["not-steered"]
        assert p_value(server, target) > 1e-5
