"""Lookup and the governor on real servers. The tests of the output stand beside the others."""

import pytest
import torch

from support import eagle, tiny
from support.eagle import CHAIN, EAGER, GOVERNOR, LOOKUP, SWITCHING, TREE, assert_lossless, flags


@pytest.fixture(scope="module")
def random_head(head_of):
    return head_of("llama", updates=0)


def quoting(target, row=0):
    """A prompt that holds a text of the target's own, and then its start again."""
    text = target.training_text[row].tolist()
    return text + text[:6]


def rounds(answer):
    return answer["meta_info"]["spec_correct_drafts_histogram"]


@pytest.mark.parametrize(("tree", "depth"), [(CHAIN, 3), (TREE, 7)], ids=["chain", "tree"])
def test_lookup_drafts_what_the_head_cannot(launch, target, random_head, tree, depth):
    prompts = [quoting(target, row) for row in range(24)]
    with launch(*flags(target, random_head, tree), *LOOKUP, "--chunked-prefill-size", 16) as server:
        assert_lossless(server, target, prompts, [16] * len(prompts))  # it learns here
        cached = assert_lossless(server, target, prompts, [16] * len(prompts))
        assert all(answer["meta_info"]["cached_tokens"] for answer in cached)
        assert eagle.accept_length(cached) > 1.25
        assert max(len(rounds(answer)) for answer in cached) == depth + 1
        # Its rows now hold these very answers, which must not reach other requests.
        starts = [prompt[:4] for prompt in prompts]
        assert eagle.accept_length(assert_lossless(server, target, starts, [8] * len(starts))) < 1.1


@pytest.mark.parametrize(
    ("changes", "passes"),
    [({}, 2), ({"switches": ("fc_norm", "qk_norm")}, 2), ({"layers": 2}, 22)],
    ids=["KV alone", "with norms", "two layers"],
)
def test_the_head_misses_nothing_in_a_pause(launch, target, head_of, tmp_path, changes, passes):
    head, [prompt] = head_of("llama", updates=0, **changes), tiny.prompts(3)
    env = {"TEST_DRAFT_SIZES": "0," * 20 + "3", "TEST_SPY": str(tmp_path)}
    paused = (*flags(target, head, TREE, EAGER), *GOVERNOR, "--skip-server-warmup")
    with launch(*paused, env=env) as server:
        [answer] = assert_lossless(server, target, [prompt], [22])
    # The prefill, and the last step, which warms the head.
    seen = [torch.load(path) for path in sorted(tmp_path.iterdir())]
    assert len(seen) == passes
    text = torch.tensor([prompt + answer["output_ids"]])
    logits = head.unroll(target.states(text, head.plan.taps)[0], text, 1)[0, 0, -2]
    torch.testing.assert_close(seen[-1]["logits"][0], logits, atol=1e-3, rtol=0)


def test_a_useless_head_is_reported_once_and_set_aside(launch, target, random_head):
    with launch(*flags(target, random_head, TREE), *GOVERNOR) as server:
        for _ in range(20):
            assert_lossless(server, target, tiny.prompts(5), [400])
            if eagle.codes(server):
                break
        assert_lossless(server, target)
        assert eagle.codes(server) == ["nothing-accepted"]
        assert server.log.count("sgl-eagle3 probe") == 1
        busiest = max(eagle.status(server)["gears"], key=lambda gear: gear["batches"])
        assert busiest["steps"] == 0


def test_two_ranks_draft_and_switch_alike(launch, target_of, head_of):
    target = target_of("gpt_oss")
    adaptive = (*flags(target, head_of("gpt_oss"), TREE), *LOOKUP, *GOVERNOR, "--tp-size", 2)
    with launch(*adaptive, env=SWITCHING) as server:
        assert eagle.accept_length(assert_lossless(server, target)) > 1.1
        assert_lossless(server, target, [quoting(target)], [30])
        assert eagle.sizes_used(server) == [(0, 1), (1, 2), (2, 4), (3, 8)]


def test_a_rank_that_cannot_build_the_smaller_sizes_leaves_the_rest(launch, target, head):
    adaptive = (*flags(target, head, TREE), *LOOKUP, *GOVERNOR)
    with launch(*adaptive, env={"TEST_FAULT": "smaller-sizes:all"}) as server:
        assert eagle.accept_length(assert_lossless(server, target)) > 1.2
        status = eagle.status(server)
        assert (status["mode"], status["lookup"], status["governor"]) == ("graph", True, False)
        assert eagle.codes(server) == ["not-steered"]
