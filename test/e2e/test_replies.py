"""Whole replies to generated traffic are the plain server's, however many tokens a step yields."""

import os
import random
import string
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.prompts import builtin_prompts
from sgl_eagle3.servers.server import wait_until_ready
from support import eagle, replies, tiny
from support.eagle import CHAIN, GOVERNOR, LOOKUP, SWITCHING, TREE
from support.traffic import Request, Traffic, splitting_tokenizer, tool_call

pytestmark = pytest.mark.both_versions

CONTEXT = 192
MIXED = ("--enable-mixed-chunk", "--chunked-prefill-size", 32)
HARMLESS = {"nothing-accepted"}  # no head guesses a call that a regex forces
# Lookup drafts these well, and most of their characters take several tokens.
REPEATING = [
    "one two three four five six. " * 4 + "one",
    "你好，世界。今天天气很好。" * 3,
    "😀 🎉 café, naïve 🚀. " * 4,
    "Привет, мир! Как дела? " * 3,
    "안녕하세요 세계. " * 3,
    "for i in range(3):\n    print(i)\n" * 3,
]


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    splitting_tokenizer().save_pretrained(folder)
    return "--tokenizer-path", folder, "--context-length", CONTEXT, "--tool-call-parser", "hermes"


@pytest.fixture(scope="module")
def plain(launch, target, common):
    with launch(*eagle.flags(target), *common) as server:
        yield server


def tiny_traffic(plain, count):
    draw = random.Random(0)
    texts = ["".join(draw.choices(string.ascii_letters, k=length)) for length in range(4, 24, 2)]
    prompts = [*texts, *tiny.prompts(*range(4, 44, 4))]
    return Traffic(plain, prompts, longest=24, context=CONTEXT, seed=count, call_gap="").requests(
        count
    )


def assert_same_replies(plain, ours, requests, tolerance=1e-4):
    """Returns the accept length."""
    comparison, answers = replies.compare(plain, ours, requests, tolerance)
    drafted = [reply for reply in answers if reply.steps]
    steps = sum(reply.steps for reply in drafted)
    accept_length = steps and sum(each.usage["completion_tokens"] - 1 for each in drafted) / steps
    print(f"accept length {accept_length:.2f}, {comparison}")
    assert not comparison.differences, str(comparison)
    for request, reply in zip(requests, answers, strict=True):
        assert not request.tools or (reply.choices and all(each.calls for each in reply.choices))
    return accept_length


@pytest.mark.parametrize(
    ("tree", "more", "count"),
    [
        pytest.param(TREE, (*MIXED, *LOOKUP, *GOVERNOR), 200, id="mixed-chunks"),
        pytest.param(CHAIN, MIXED, 800, id="chain", marks=pytest.mark.slow),
        pytest.param(CHAIN, ("--page-size", 4), 600, id="pages", marks=pytest.mark.slow),
    ],
)
def test_generated_traffic(launch, target, head, common, plain, tree, more, count):
    with launch(*eagle.flags(target, head, tree), *common, *more, env=SWITCHING) as ours:
        assert assert_same_replies(plain, ours, tiny_traffic(plain, count)) > 1.3
        assert set(eagle.codes(ours)) <= HARMLESS


def test_under_the_overlap_scheduler(launch, target, head, common, plain):
    with launch(*eagle.flags(target, head, TREE), *common, env={"TEST_OVERLAP": "1"}) as ours:
        assert assert_same_replies(plain, ours, tiny_traffic(plain, 120)) > 1.3
        assert set(eagle.codes(ours)) <= HARMLESS


@pytest.mark.slow
def test_thousands_of_mixed_requests(launch, target, head, common, plain):
    requests = tiny_traffic(plain, int(os.environ.get("TEST_REQUESTS", 2000)))
    assert sum(request.tools and request.stream for request in requests) > len(requests) / 40
    with launch(*eagle.flags(target, head, TREE), *common, *LOOKUP) as ours:
        assert assert_same_replies(plain, ours, requests) > 1.5
        assert set(eagle.codes(ours)) <= HARMLESS


@pytest.mark.slow
def test_calls_through_several_workers_in_increments(launch, target, head, common):
    more = ("--tokenizer-worker-num", 2, "--incremental-streaming-output", *LOOKUP)
    leads = ["Let me look."[:length] for length in range(1, 13)]
    requests = [replace(tool_call(lead, "now", {}), choices=2) for lead in leads]
    env = {"SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300"}  # each worker imports SGLang anew
    with launch(*eagle.flags(target, head, TREE), *common, *more, env=env, within=600) as ours:
        for lead, reply in zip(leads, replies.send_all(ours, requests), strict=True):
            assert [(each.text, each.calls) for each in reply.choices] == [(lead, {0: "now{}"})] * 2
            assert all(each.longest_chunk <= 2 for each in reply.choices)  # the longest token
        same = Request("generate", requests[-1].prompt_ids(ours), requests[-1].sampling)
        reply = replies.send(ours, same)
        assert reply.usage["completion_tokens"] > 1.5 * reply.steps > 0


def test_after_a_late_fallback_the_whole_context_is_there(launch, target, head, common, plain):
    requests = [
        Request("generate", tiny.prompts(length)[0], {"temperature": 0, "max_new_tokens": wanted})
        for length in range(CONTEXT - 14, CONTEXT + 1)
        for wanted in (CONTEXT - length, CONTEXT - length + 1, None)
    ]
    with launch(*eagle.flags(target, head, TREE), *common, env={"TEST_FAULT": "pool:all"}) as ours:
        assert eagle.status(ours)["mode"] == "plain"
        assert_same_replies(plain, ours, requests)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("governor", "count", "least_accept_length"),
    [("", 400, 1), ("off", 400, 1.3)],  # under this load the governor may hardly draft
    ids=["default-flags", "always-drafting"],
)
def test_the_real_model(launch, governor, count, least_accept_length):
    context, env = 192, {"SGL_EAGLE3_LOOKUP": "", "SGL_EAGLE3_GOVERNOR": governor}
    model = ("--model-path", local_folder(TARGET), "--context-length", context, "--sleep-on-idle")
    model += ("--tool-call-parser", "qwen")
    head = ("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", HEAD)
    with launch.started(*model) as plain, launch.started(*model, *head, env=env) as ours:
        wait_until_ready(plain, ours)
        texts = [turns[-1]["content"][:200] for turns in builtin_prompts()[:12]]
        encode = AutoTokenizer.from_pretrained(local_folder(TARGET)).encode
        prompts = [*texts, *map(encode, REPEATING)]
        requests = Traffic(plain, prompts, longest=16, context=context, call_gap="\n").requests(
            count
        )
        assert assert_same_replies(plain, ours, requests, tolerance=5e-4) > least_accept_length
