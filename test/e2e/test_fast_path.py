"""The CPU platform's fast path against SGLang's step, which serves log-probabilities."""

import pytest

from sgl_eagle3.testing.lossless import assert_first_choices
from support import eagle, tiny
from support.eagle import CHAIN, GOVERNOR, LOOKUP, SWITCHING, TREE, assert_lossless, flags

# It drains unevenly: from too many for a graph, through a padded one, to one request.
BATCH, LENGTHS = tiny.prompts(3, 17, 8, 1, 6), (33, 4, 25, 12, 18)


def greedy(server, prompts, lengths, more=None, **options):
    usual = {"temperature": 0, "ignore_eos": True} | (more or {})
    settings = [usual | {"max_new_tokens": length} for length in lengths]
    return server.generate(input_ids=prompts, sampling_params=settings, **options)


def direct_steps(server):
    return eagle.status(server)["direct_steps"]


def tokens(answers):
    return [answer["output_ids"] for answer in answers]


@pytest.mark.parametrize(
    ("family", "tree"),
    [
        pytest.param("llama", TREE, marks=pytest.mark.both_versions),
        pytest.param("llama", CHAIN, marks=pytest.mark.slow),
        ("gpt_oss", TREE),
    ],
    ids=["tree", "chain", "GPT-OSS"],
)
def test_it_gives_the_targets_tokens_and_kv(launch, target_of, head_of, family, tree):
    target = target_of(family)
    with launch(*flags(target, head_of(family), tree), *LOOKUP, *GOVERNOR, env=SWITCHING) as server:
        before = direct_steps(server)
        direct = greedy(server, BATCH, LENGTHS)
        assert (taken := direct_steps(server)) > before + 5
        longer = [prompt + answer for prompt, answer in zip(BATCH, tokens(direct), strict=True)]
        reusing = assert_lossless(server, target, longer, [4] * len(longer))
        assert reusing[0]["meta_info"]["cached_tokens"] > 30
        assert tokens(assert_lossless(server, target, BATCH, LENGTHS)) == tokens(direct)
        for more in ({"frequency_penalty": 1}, {"logit_bias": {"7": 1}}):
            greedy(server, BATCH[:1], [8], more)
        assert direct_steps(server) == taken
        mixed = [{"temperature": each, "max_new_tokens": 9, "ignore_eos": True} for each in (2, 0)]
        answers = server.generate(input_ids=[BATCH[0]] * 2, sampling_params=mixed)
        assert tokens(answers)[0] != tokens(answers)[1] == tokens(direct)[0][:9]
        assert direct_steps(server) > taken


@pytest.mark.parametrize(
    "tree",
    [
        pytest.param(TREE, marks=pytest.mark.both_versions),
        pytest.param(CHAIN, marks=pytest.mark.slow),
    ],
    ids=["tree", "chain"],
)
def test_it_drafts_what_sglangs_step_drafts(launch, target, head, tree):
    """A stale or badly padded buffer of the head's costs acceptance only."""
    # Each size and each switch for one request, then the full size for a batch.
    env = {"TEST_DRAFT_SIZES": SWITCHING["TEST_DRAFT_SIZES"] + ",3" * 500}
    adaptive, rounds = (*flags(target, head, tree), *GOVERNOR, "--skip-server-warmup"), []
    for is_direct in (True, False):
        with launch(*adaptive, env=env) as server:
            answers = greedy(server, tiny.prompts(12), [110], return_logprob=not is_direct)
            answers += greedy(server, BATCH, LENGTHS, return_logprob=not is_direct)
            assert bool(direct_steps(server)) == is_direct
        rounds.append([each["meta_info"]["spec_correct_drafts_histogram"] for each in answers])
    assert rounds[0] == rounds[1]
    assert eagle.accept_length(answers) > 1.3


def test_it_serves_bfloat16_with_the_plain_servers_tokens(launch, target, head):
    narrow = ("--dtype", "bfloat16")
    with launch(*flags(target), *narrow) as server:
        plain = greedy(server, BATCH, LENGTHS)
    with launch(*flags(target, head, TREE), *LOOKUP, *narrow) as server:
        direct = greedy(server, BATCH, LENGTHS)
        assert direct_steps(server) > 5
    assert tokens(direct) == tokens(plain)
    assert eagle.accept_length(direct) > 1.3
    for prompt, answer in zip(BATCH, tokens(direct), strict=True):
        assert_first_choices(target.model, prompt, answer, tolerance=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "env"),
    [(["--speculative-adaptive"], {}), ([], {"SGLANG_SANITIZE_NAN_LOGITS": "1"})],
    ids=["adaptive", "sanitizing"],
)
def test_it_leaves_launches_that_need_more_to_sglang(launch, target, head, more, env):
    with launch(*flags(target, head, CHAIN), *LOOKUP, *more, env=env) as server:
        direct = greedy(server, BATCH, LENGTHS)
        assert direct_steps(server) == 0
        assert tokens(assert_lossless(server, target, BATCH, LENGTHS)) == tokens(direct)
