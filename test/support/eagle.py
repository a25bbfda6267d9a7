"""Launch flags for tiny models, and what it means for a server's answers to be right."""

import collections
import itertools
import os

import httpx

from sgl_eagle3.testing.lossless import accept_length as accept_length
from sgl_eagle3.testing.lossless import assert_is_models, greedy
from sgl_eagle3.testing.lossless import logprobs as logprobs
from support import tiny

CHAIN, TREE = (3, 1, 4), (3, 4, 8)
EAGER = ("--cuda-graph-backend-decode", "disabled")
# Leaving out 3 makes a batch of three pad, and one of five runs eagerly.
GRAPHS = ("--cuda-graph-bs-decode", 1, 2, 4)
LOOKUP, GOVERNOR = ("--eagle3-lookup", "on"), ("--eagle3-governor", "on")
ADMIN = ("--admin-api-key", "tests")  # without one, 1.0.1 refuses to change a running server
UNRECORDED = {"X-Request-Id-No-Record": "1"}
_AS_ADMIN = {"Authorization": f"Bearer {ADMIN[1]}"}
# Drafting never pays on a tiny model, so tests make every switch between two of four sizes happen.
SWITCHING = {
    "TEST_DRAFT_SIZES": "3,3,0,0,3,3,1,1,3,3,2,2,0,0,2,2,1,0,3,3,3,0,1,2,2,3",
    "TEST_BUDGETS": "-2,-1,-2,-3,-1,1,-2,-1,0",
}
# This backend verifies only chains in ragged batches, which gives a tree a fifth size.
AS_FA3 = {"TEST_RAGGED": "chains", "TEST_DRAFT_SIZES": SWITCHING["TEST_DRAFT_SIZES"] + ",4,4,1,4,2"}
AS_TRITON = {"TEST_RAGGED": "none"}
_PORTS = itertools.count(20000 + os.getpid() % 100 * 100, 20)


def flags(target, head=None, tree=CHAIN, graphs=GRAPHS):
    plain = ["--model-path", target.folder, "--max-total-tokens", 4096, "--sleep-on-idle", *graphs]
    if head is None:
        return plain
    steps, topk, draft_tokens = tree
    return [
        *plain,
        *("--speculative-algorithm", "EAGLE3"),
        *("--speculative-draft-model-path", getattr(head, "folder", head)),
        *("--speculative-num-steps", steps),
        *("--speculative-eagle-topk", topk),
        *("--speculative-num-draft-tokens", draft_tokens),
    ]


def dp_attention():
    """SGLang takes a run of ports after this one, so it lies below those that Linux hands out."""
    return ("--tp-size", 2, "--attn-dp-size", 2, "--dist-init-addr", f"127.0.0.1:{next(_PORTS)}")


def status(server):
    return server.info()["internal_states"][0]["eagle3"]


def statuses(server):
    return [state["eagle3"] for state in server.info()["internal_states"]]


def sizes_used(server):
    return [(gear["steps"], gear["draft_tokens"]) for gear in status(server)["gears"]]


def codes(server):
    return [finding["code"] for finding in status(server)["findings"]]


def assert_is_targets(target, prompt, answer, **options):
    assert_is_models(target.model, prompt, answer, **options)


def assert_lossless(server, target, prompts=None, lengths=(30, 9, 20)):
    """Answers a batch that drains unevenly, holds it to transformers, and returns the answers."""
    prompts = prompts or tiny.prompts(5, 21, 9)
    answers = greedy(server, prompts, lengths)
    assert [len(answer["output_ids"]) for answer in answers] == list(lengths)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_is_targets(target, prompt, answer)
    return answers


def assert_drafts_as(head, server, steps=3):
    """A chain accepts in each round what the plain PyTorch head would. No random head passes."""
    [prompt] = tiny.prompts(10)
    [longer] = assert_lossless(server, head.target, [prompt], [80])
    rounds = head.chain_rounds(prompt, longer["output_ids"], steps)
    [answer] = greedy(server, [prompt], [1 + len(rounds) + sum(rounds)])
    assert histogram(answer) == collections.Counter(rounds)
    assert len(set(rounds)) >= 3


def assert_head_drafts(server, target):
    """For a server with lookup: these texts are too short for it, so only a good head passes."""
    starts = target.training_text[:24, :4].reshape(3, 8, 4).tolist()  # enough steps for each size
    answers = [each for some in starts for each in assert_lossless(server, target, some, [8] * 8)]
    assert accept_length(answers) > 1.2


def histogram(answer):
    """How many rounds accepted each number of drafts."""
    counts = answer["meta_info"]["spec_correct_drafts_histogram"]
    return {accepted: count for accepted, count in enumerate(counts) if count}


def post(server, route, **body):
    response = httpx.post(f"{server.url}/{route}", json=body, headers=_AS_ADMIN, timeout=60)
    return response.raise_for_status().json()


def flushes(server):
    """Only an idle server does."""
    return httpx.post(f"{server.url}/flush_cache", headers=_AS_ADMIN, timeout=60).is_success
