"""Lookup and the governor on real servers. The tests of the output stand beside the others."""

import os
import re
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoTokenizer

from sgl_eagle3.testing.lossless import assert_first_choices
from support import eagle, tiny, triton_interpreter
from support.eagle import CHAIN, EAGER, GOVERNOR, LOOKUP, SWITCHING, TREE, assert_lossless, flags

slow = pytest.mark.slow
NO_DRAFTS = {"custom_params": {"eagle3_drafts": False}}


@pytest.fixture(scope="module")
def random_head(head_of):
    return head_of("llama", updates=0)


def quoting(target, row=0):
    """A prompt that holds a text of the target's own, and then its start again."""
    text = target.training_text[row].tolist()
    return text + text[:6]


def rounds(answer):
    return answer["meta_info"]["spec_correct_drafts_histogram"]


@pytest.mark.parametrize(
    ("tree", "depth"), [pytest.param(CHAIN, 3, marks=slow), (TREE, 7)], ids=["chain", "tree"]
)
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
    [
        ({}, 2),
        pytest.param({"switches": ("fc_norm", "qk_norm")}, 2, marks=slow),
        pytest.param({"layers": 2}, 22, marks=slow),
    ],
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


@pytest.mark.both_versions
def test_nor_in_a_prompt_that_arrives_during_one(launch, target, head_of, tmp_path):
    head, [prompt] = head_of("llama", updates=0), tiny.prompts(40)
    env = {"TEST_DRAFT_SIZES": "0," * 3 + "3", "TEST_SPY": str(tmp_path)}
    chunks = ("--chunked-prefill-size", 16, "--skip-server-warmup")
    with launch(*flags(target, head, TREE, EAGER), *GOVERNOR, *chunks, env=env) as server:
        assert_lossless(server, target, [prompt[:5]], [2])  # its prefix is cached, too
        [answer] = assert_lossless(server, target, [prompt], [4])
    # The first request's prefill, and the last step.
    _, warming = (torch.load(path) for path in sorted(tmp_path.iterdir()))
    text = torch.tensor([prompt + answer["output_ids"]])
    logits = head.unroll(target.states(text, head.plan.taps)[0], text, 1)[0, 0, -2]
    torch.testing.assert_close(warming["logits"][0], logits, atol=1e-3, rtol=0)


def test_nor_while_lookup_drafts_alone(launch, target, random_head, tmp_path):
    """With one step and no graph for it, every pass of the head is seen."""
    env = {"TEST_DRAFT_SIZES": "1," * 9 + "2," * 40 + "2", "TEST_BUDGETS": "-2,-1," * 4 + "0," * 50}
    env["TEST_BUDGETS"] += "0"
    env |= {"TEST_SPY": str(tmp_path), "SGLANG_DISABLE_DRAFT_EXTEND_CUDA_GRAPH": "1"}
    adaptive = (*flags(target, random_head, (1, 4, 5)), *LOOKUP, *GOVERNOR, "--skip-server-warmup")
    prompt = AutoTokenizer.from_pretrained(target.folder).encode("abcde" * 8)
    settings = {"temperature": 0, "max_new_tokens": 45, "regex": "(abcde){20}"}
    with launch(*adaptive, env=env) as server:
        answer = server.generate(input_ids=prompt, sampling_params=settings)
        assert sum(eagle.status(server)["accepted"]["lookup"]) > 10
    text = torch.tensor([prompt + answer["output_ids"]])
    logits = random_head.unroll(target.states(text, random_head.plan.taps)[0], text, 1)[0, 0, -2]
    last = torch.load(max(tmp_path.iterdir()))["logits"][0]
    torch.testing.assert_close(last, logits, atol=1e-3, rtol=0)


@pytest.mark.both_versions
def test_a_budget_goes_to_the_request_that_quotes(launch, target, random_head):
    """Four requests share eight tokens, and the last has asked for no drafts."""
    tokenizer = AutoTokenizer.from_pretrained(target.folder)
    quote, others = tokenizer.encode("abc" * 20), tiny.prompts(5, 6)
    usual = {"temperature": 0, "ignore_eos": True, "max_new_tokens": 30}
    looping = usual | {"regex": "(abc){20}"}
    settings = [looping, usual, usual, looping | NO_DRAFTS]
    env = {"TEST_DRAFT_SIZES": "3", "TEST_BUDGETS": "1"}
    with launch(*flags(target, random_head, TREE), *LOOKUP, *GOVERNOR, env=env) as server:
        answers = server.generate(input_ids=[quote, *others, quote], sampling_params=settings)
    quoted, *unsure, undrafted = (each["meta_info"] for each in answers)
    assert answers[0]["output_ids"] == answers[-1]["output_ids"]
    assert quoted["spec_accept_length"] > 3
    assert all(each["spec_cap_length"] < quoted["spec_cap_length"] / 1.3 for each in unsure)
    assert undrafted["spec_num_proposed_drafts"] == 0 and undrafted["spec_verify_ct"] == 29


@slow
def test_the_triton_kernels_draft_what_the_cpus_do(launch, target, head):
    """Log-probabilities are asked for, so each step is SGLang's own, as on a GPU."""
    adaptive = (*flags(target, head, TREE), *LOOKUP, *GOVERNOR, "--skip-server-warmup")
    fused = {"TEST_FUSED_LOOKUP": "1", "TRITON_INTERPRET": "1"}
    prompts, seen = [quoting(target, row) for row in range(3)], []
    for env in ({}, fused):
        with launch(*adaptive, env=SWITCHING | env, cold=bool(env)) as server:
            seen.append([*map(rounds, assert_lossless(server, target, prompts, [40, 9, 30]))])
            assert eagle.status(server)["lookup"] and len(eagle.sizes_used(server)) == 4
    assert seen[0] == seen[1]
    assert max(map(len, seen[1])) > TREE[0] + 1  # deeper than the head drafts


def test_two_ranks_draft_and_switch_alike(launch, target_of, head_of):
    target = target_of("gpt_oss")
    adaptive = (*flags(target, head_of("gpt_oss"), TREE), *LOOKUP, *GOVERNOR, "--tp-size", 2)
    with launch(*adaptive, env=SWITCHING) as server:
        eagle.assert_head_drafts(server, target)
        assert_lossless(server, target, [quoting(target)], [30])
        assert eagle.sizes_used(server) == [(0, 1), (0, 8), (1, 8), (3, 8)]


@pytest.mark.parametrize(
    ("fault", "lost", "cause"),
    [
        pytest.param("smaller-sizes", "governor", "sabotaged", marks=slow),
        ("no-room-for-sizes", "governor", "that was left for prefill"),
        ("lookup-tables", "lookup", "OutOfMemoryError"),
        pytest.param("lookup-kernels", "lookup", "sabotaged", marks=slow),
    ],
)
def test_our_own_fault_costs_only_that_feature(launch, target, head, fault, lost, cause):
    adaptive = (*flags(target, head, TREE), *LOOKUP, *GOVERNOR)
    with launch(*adaptive, env={"TEST_FAULT": f"{fault}:all"} | SWITCHING) as server:
        eagle.assert_head_drafts(server, target)
        status = eagle.status(server)
        cap = server.info()["internal_states"][0]["effective_max_running_requests_per_dp"]
    assert (cap == 48) == (lost == "governor")
    kept = {feature for feature in ("lookup", "governor") if status[feature]}
    assert (status["mode"], kept) == ("graph", {"lookup", "governor"} - {lost})
    [finding] = status["findings"]
    assert finding["code"] == "not-steered" and cause in finding["message"]


@pytest.mark.both_versions
def test_the_accept_rate_counts_the_drafts_that_were_proposed(launch, target, head):
    reporting = ("--enable-metrics", "--decode-log-interval", 12, "--skip-server-warmup")
    env = {"TEST_DRAFT_SIZES": "3,3,3,1,1,0", "TEST_BUDGETS": "-1,-1,-1,1,1,0"}
    with launch(*flags(target, head), *GOVERNOR, *reporting, env=env) as server:
        [answer] = assert_lossless(server, target, tiny.prompts(10), [80])
        sizes, log = eagle.status(server)["gears"], server.log
        metrics = httpx.get(f"{server.url}/metrics", follow_redirects=True).text
    meta = answer["meta_info"]
    proposed = sum(size["steps"] * size["batches"] for size in sizes)
    assert meta["spec_num_proposed_drafts"] == proposed < 3 * meta["spec_verify_ct"]
    assert meta["spec_accept_rate"] == meta["spec_num_correct_drafts"] / proposed
    # A size grows one step late, so a cycle of six steps proposes 0, 3, 3, 1, 1 and 0 drafts.
    length, rate = map(float, re.findall(r"accept len: (\S+), accept rate: (\S+),", log)[-1])
    assert length > 1 and rate == pytest.approx((length - 1) * 6 / 8, abs=0.02)
    [gauge] = re.findall(r"^sglang:spec_accept_rate{.*} (\S+)", metrics, re.MULTILINE)
    assert float(gauge) == pytest.approx(rate, abs=0.01)


def test_a_mixed_chunk_keeps_the_running_requests_tables(launch, target, random_head, tmp_path):
    mixing = ("--enable-mixed-chunk", "--chunked-prefill-size", 16, "--skip-server-warmup")
    prompts = [quoting(target), *tiny.prompts(90, 70)]
    env = {"TEST_TEXTS_STARTED": str(tmp_path / "started")}
    with launch(*flags(target, random_head), *LOOKUP, *mixing, env=env) as server:
        settings = {"temperature": 0, "max_new_tokens": 24}
        answers = server.generate(input_ids=prompts, sampling_params=settings)
    assert (tmp_path / "started").read_text().split() == [str(len(p)) for p in prompts]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_first_choices(target.model, prompt, answer["output_ids"])


@slow
@pytest.mark.both_versions_when_slow
@pytest.mark.parametrize("graphs", [EAGER, ("--cuda-graph-bs-decode", 3)], ids=["eager", "graph"])
def test_a_step_without_drafts_runs_tritons_decode_kernel(tmp_path, monkeypatch, graphs):
    saboteur = Path(triton_interpreter.__file__).with_name("saboteur")
    monkeypatch.setenv("PYTHONPATH", str(saboteur), prepend=os.pathsep)
    small = {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    target = tiny.Target(tmp_path / "target", "gpt_oss", **small)
    sizes = {"target_layers": 4, "taps": (1, 2, 3), "heads": 2, "kv_heads": 1}
    head = tiny.TrainedHead(tmp_path / "head", target, updates=0, **sizes)
    calls = tmp_path / "calls"
    env = {"TEST_DRAFT_SIZES": "0,0,1,1,0,0", "TEST_TRITON_CALLS": str(calls)}
    words = (*flags(target, head, (1, 2, 3), graphs), *triton_interpreter.FLAGS, *GOVERNOR)
    launch = triton_interpreter.InterpreterLauncher(tmp_path / "logs")
    with launch, launch(*words, env=env) as server:
        assert_lossless(server, target, tiny.prompts(5, 9), [7, 7])
        assert len(eagle.sizes_used(server)) > 1
    kinds = set(calls.read_text().splitlines())
    assert "DECODE" in kinds and "TARGET_VERIFY 1" not in kinds, kinds
