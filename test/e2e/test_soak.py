"""Mixed requests, some bad and some abandoned, with a KV pool so small that many are retracted."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from sgl_eagle3.testing.lossless import assert_first_choices, assert_is_models
from support import eagle, tiny

REQUESTS = int(os.environ.get("TEST_REQUESTS", 2000))
CONCURRENCY, CONTEXT = 16, 256
MOST_GROWTH = 16 << 20  # bytes, over the second half
KINDS = {"greedy": 50, "shared prefix": 15, "sampled": 15, "disconnect": 10, "bad": 10}
BAD = (
    {"input_ids": [1] * (CONTEXT + 1)},
    {"input_ids": []},
    {"input_ids": "text"},
    {"sampling_params": {"temperature": -1}},
    {"sampling_params": {"max_new_tokens": 2 * CONTEXT}},
    {"sampling_params": {"json_schema": "{"}},
)
FLAGS = (
    *("--max-total-tokens", 1024, "--context-length", CONTEXT, "--chunked-prefill-size", 64),
    *("--schedule-conservativeness", 0.1),  # admits more than will fit
    *("--speculative-algorithm", "EAGLE3", *eagle.LOOKUP),
)
AUDITED = {"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1"}  # a lost slot then ends the server


def send(http, model, number):
    """Returns how often the request was retracted."""
    rng = random.Random(number)
    [kind] = rng.choices(list(KINDS), KINDS.values())
    # In every fourth hundred, all requests suit the CPU platform's fast path.
    is_simple = number // 100 % 4 == 3
    kind = "greedy" if is_simple and kind == "sampled" else kind
    [prompt] = tiny.prompts(rng.randint(1, 80), seed=number)
    if kind == "shared prefix":
        prompt = tiny.prompts(60, seed=number % 3)[0] + prompt[:20]
    settings = {"temperature": 0, "max_new_tokens": rng.randint(1, 120)}
    if kind == "sampled":
        settings |= {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": rng.choice([0, 0.5])}
    body = {"input_ids": prompt, "sampling_params": settings, "return_logprob": not is_simple}

    if kind == "bad":
        assert http.post("/generate", json=body | rng.choice(BAD)).status_code in (400, 422)
        return 0
    if kind == "disconnect":
        with http.stream("POST", "/generate", json=body | {"stream": True}) as reply:
            next(reply.iter_bytes())
        return 0
    answer = http.post("/generate", json=body).raise_for_status().json()
    assert len(answer["output_ids"]) == settings["max_new_tokens"]
    if is_simple:
        assert_first_choices(model, prompt, answer["output_ids"])
    elif kind != "sampled":
        assert_is_models(model, prompt, answer)
    return answer["meta_info"]["num_retractions"]


def memory(server):
    """Anonymous pages only: the share of mapped libraries changes as other programs come and go."""
    leader = psutil.Process(server.process.pid)
    usages = (each.memory_info() for each in [leader, *leader.children(recursive=True)])
    return sum(usage.rss - usage.shared for usage in usages)


@pytest.mark.slow
@pytest.mark.parametrize("governor", ["on", "off"])  # under this load it mostly steps aside
def test_no_token_is_wrong_and_nothing_leaks(launch, target, head, governor):
    pair = ("--model-path", target.folder, "--speculative-draft-model-path", head.folder)
    limits = httpx.Limits(max_keepalive_connections=0)
    with (
        launch(*pair, *FLAGS, "--eagle3-governor", governor, env=AUDITED) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False, limits=limits) as http,
        ThreadPoolExecutor(CONCURRENCY) as pool,
    ):
        retractions, sizes = 0, []
        for half in (range(REQUESTS // 2), range(REQUESTS // 2, REQUESTS)):
            retractions += sum(pool.map(lambda number: send(http, target.model, number), half))
            sizes.append(memory(server))
        time.sleep(3)  # SGLang audits its pools while idle
        assert [rank["num_used_tokens"] for rank in http.get("/v1/loads").json()["loads"]] == [0]
        assert eagle.status(server)["mode"] != "plain"
    assert retractions > 0
    print(f"{sizes[0] >> 20} MiB, and then {sizes[1] >> 20}")
    assert sizes[1] - sizes[0] <= MOST_GROWTH
