"""Greedy output is the target's: the same as plain decoding's, and as transformers'."""

import pytest
import torch

from sgl_eagle3.testing.lossless import assert_first_choices
from support import eagle, tiny
from support.eagle import (
    CHAIN,
    EAGER,
    GOVERNOR,
    GRAPHS,
    LOOKUP,
    SWITCHING,
    TREE,
    assert_lossless,
    flags,
)

slow, both_versions = pytest.mark.slow, pytest.mark.both_versions
OVERLAP = {"TEST_OVERLAP": "1"}
CHUNKED = ("--chunked-prefill-size", 32)


def workload(server, target):
    [alone] = assert_lossless(server, target, tiny.prompts(12, seed=1), [40])
    draining = assert_lossless(server, target, tiny.prompts(3, 17, 8, 1, 6), [33, 4, 25, 12, 18])
    [long] = tiny.prompts(100, seed=2)
    [chunked] = assert_lossless(server, target, [long], [15])
    # The second of these shares generated tokens too, whose KV verification put in place.
    shared = [long[:70] + [1, 2, 3], long + chunked["output_ids"][:12] + [4]]
    hits = assert_lossless(server, target, shared, [20, 20])
    cached = [hit["meta_info"]["cached_tokens"] for hit in hits]
    assert cached[0] >= 64 and cached[1] > len(long)
    return [alone, *draining, chunked, *hits]


@pytest.fixture(scope="module")
def plain_answers(launch, target):
    with launch(*flags(target), *CHUNKED) as server:
        assert "eagle3" not in server.info()["internal_states"][0]
        assert "sgl-eagle3" not in server.log
        return workload(server, target)


def assert_one_request_can_go_without_drafts(server, target):
    [prompt], usual = tiny.prompts(10), {"temperature": 0, "ignore_eos": True, "max_new_tokens": 30}
    settings = [usual | {"custom_params": {"eagle3_drafts": each}} for each in (None, False)]
    for in_sglangs_step in (True, False):
        answers = server.generate(
            input_ids=[prompt] * 2, sampling_params=settings, return_logprob=in_sglangs_step
        )
        drafted, undrafted = (each["meta_info"]["spec_verify_ct"] for each in answers)
        assert drafted < undrafted == 29
        assert answers[0]["output_ids"] == answers[1]["output_ids"]
        assert_first_choices(target.model, prompt, answers[1]["output_ids"])
    before = eagle.status(server)
    server.generate(input_ids=prompt, sampling_params=settings[1])
    assert all(eagle.status(server)[key] == before[key] for key in ("rounds", "speedup", "state"))


@pytest.mark.both_versions
@pytest.mark.parametrize("tree", [pytest.param(CHAIN, marks=slow), TREE], ids=["chain", "tree"])
def test_graphs_and_eager_give_plain_decodings_output(launch, target, head, plain_answers, tree):
    rounds = {}
    for mode, graphs in {"graph": GRAPHS, "eager": EAGER}.items():
        with launch(*flags(target, head, tree, graphs), *CHUNKED) as server:
            answers = workload(server, target)
            assert eagle.status(server)["mode"] == mode
            assert_one_request_can_go_without_drafts(server, target)
        for answer, plain in zip(answers, plain_answers, strict=True):
            assert answer["output_ids"] == plain["output_ids"]
            torch.testing.assert_close(eagle.logprobs(answer), eagle.logprobs(plain))
        assert 1.3 < eagle.accept_length(answers) < tree[0] + 1
        rounds[mode] = [answer["meta_info"]["spec_verify_ct"] for answer in answers]
    # A stale or badly padded draft buffer costs acceptance only, so it would show only here.
    assert rounds["graph"] == rounds["eager"]


@pytest.mark.parametrize(
    ("tree", "graphs", "env"),
    [
        pytest.param(CHAIN, GRAPHS, {}, id="chain"),
        pytest.param(TREE, GRAPHS, {}, id="tree"),
        pytest.param(
            TREE, EAGER, {"SGL_EAGLE3_CPU_KERNELS": "torch"}, id="eager, in torch", marks=slow
        ),
        pytest.param(TREE, GRAPHS, OVERLAP | eagle.AS_FA3, id="as on fa3", marks=both_versions),
        pytest.param(TREE, GRAPHS, OVERLAP | eagle.AS_TRITON, id="as on triton", marks=slow),
        pytest.param(CHAIN, (*GRAPHS, "--page-size", 4), OVERLAP, id="pages", marks=slow),
    ],
)
def test_so_do_lookup_and_the_governor(launch, target, head, plain_answers, tree, graphs, env):
    adaptive = (*flags(target, head, tree, graphs), *CHUNKED, *LOOKUP, *GOVERNOR)
    with launch(*adaptive, env=SWITCHING | env) as server:
        answers = workload(server, target)
        eagle.assert_head_drafts(server, target)
        assert_one_request_can_go_without_drafts(server, target)
        assert len(eagle.sizes_used(server)) == 4 + (env.get("TEST_RAGGED") == "chains")
        assert eagle.codes(server) == []
    for answer, plain in zip(answers, plain_answers, strict=True):
        assert answer["output_ids"] == plain["output_ids"]
        torch.testing.assert_close(eagle.logprobs(answer), eagle.logprobs(plain))


@pytest.mark.parametrize(
    ("tree", "more", "env"),
    [
        pytest.param((1, 1, 2), (), {}, id="one step", marks=slow),
        pytest.param(CHAIN, ("--page-size", 4), {}, id="pages"),
        pytest.param(TREE, (), {"SGL_EAGLE3_CPU_KERNELS": "torch"}, id="plain torch", marks=slow),
        pytest.param(TREE, (), OVERLAP, id="overlap scheduler", marks=slow),
    ],
)
def test_other_settings(launch, target, head, tree, more, env):
    with launch(*flags(target, head, tree), *more, env=env) as server:
        assert eagle.accept_length(workload(server, target)) > 1.2
        assert eagle.status(server)["mode"] == "graph"
        assert server.info()["disable_overlap_schedule"] == ("TEST_OVERLAP" not in env)


@pytest.mark.both_versions
@pytest.mark.parametrize(
    "more", [pytest.param((), marks=slow), (*LOOKUP, *GOVERNOR)], ids=["head alone", "adaptive"]
)
def test_a_request_may_run_to_the_end_of_the_context(launch, target, head, more):
    [prompt] = tiny.prompts(tiny.CONTEXT - 60)
    with launch(*flags(target, head, TREE), *more, env=SWITCHING) as server:
        settings = {"temperature": 0, "max_new_tokens": None}
        answer = server.generate(input_ids=prompt, sampling_params=settings, return_logprob=True)
    assert len(answer["output_ids"]) > 40
    eagle.assert_is_targets(target, prompt, answer)


def test_with_the_plugin_off_stock_eagle3_runs_on_the_platform(launch, target, head):
    with launch(*flags(target, head), "--eagle3-on-fault=error", env={"SGL_EAGLE3": "0"}) as server:
        assert eagle.accept_length(assert_lossless(server, target)) > 1.2
        assert "eagle3" not in server.info()["internal_states"][0]


def test_updated_weights_are_served(launch, target, tmp_path):
    other = tiny.Target(tmp_path, seed=5)
    with launch(*flags(target), *eagle.ADMIN) as server:
        assert_lossless(server, target)
        assert eagle.post(server, "update_weights_from_disk", model_path=str(tmp_path))["success"]
        assert_lossless(server, other)


@pytest.mark.both_versions
def test_a_launch_with_no_draft_steps_serves(launch, target, head):
    with launch(*flags(target, head, (0, 4, 8))) as server:
        assert_lossless(server, target, tiny.prompts(12, 5), [20, 9])
