"""2,000 mixed requests at concurrency 16, with a KV pool so small that requests are retracted.

A tiny model makes it cheap to hold every greedy token to transformers. Writes results/soak.json,
and exits with 1 after a crash, a wrong token, a leaked KV slot or growing memory.
"""

import argparse
import collections
import contextlib
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import httpx
import psutil
import torch
from machine import save
from transformers import AutoModelForCausalLM

from sgl_eagle3.bench.contenders import Lineup, speculation, started
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.cli.numbers import positive
from sgl_eagle3.servers.fork_server import quickest_spawn
from sgl_eagle3.servers.server import wait_until_ready
from sgl_eagle3.testing import write_miniatures
from sgl_eagle3.testing.lossless import assert_first_choices, assert_is_models
from sgl_eagle3.testing.models import prompts

CONCURRENCY, POOL, CONTEXT, ROUNDS = 16, 1024, 256, 10
MOST_GROWTH = 0.02  # of memory, over the second half
KINDS = {"greedy": 50, "shared prefix": 15, "sampled": 15, "disconnect": 10, "bad": 10}
BAD = (
    {"input_ids": [1] * (CONTEXT + 1)},
    {"input_ids": []},
    {"input_ids": "text"},
    {"sampling_params": {"temperature": -1}},
    {"sampling_params": {"max_new_tokens": 2 * CONTEXT}},
    {"sampling_params": {"json_schema": "{"}},
)
FLAGS = [
    f"--max-total-tokens={POOL}",
    f"--context-length={CONTEXT}",
    "--chunked-prefill-size=64",
    "--schedule-conservativeness=0.1",  # admits more than will fit
]
ENV = {
    "SGLANG_PLATFORM": "sgl_eagle3_cpu",
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",  # a lost slot then ends the server
    "OMP_NUM_THREADS": "1",
}


def send(http: httpx.Client, model, number: int) -> collections.Counter:
    rng = random.Random(number)
    [kind] = rng.choices(list(KINDS), KINDS.values())
    # In every fourth hundred, all requests suit the CPU platform's fast path.
    is_simple = number // 100 % 4 == 3
    kind = "greedy" if is_simple and kind == "sampled" else kind
    [prompt] = prompts(rng.randint(1, 80), seed=number)
    if kind == "shared prefix":
        prompt = prompts(60, seed=number % 3)[0] + prompt[:20]
    settings = {"temperature": 0, "max_new_tokens": rng.randint(1, 120)}
    if kind == "sampled":
        settings |= {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": rng.choice([0, 0.5])}
    body = {"input_ids": prompt, "sampling_params": settings, "return_logprob": not is_simple}

    if kind == "bad":
        status = http.post("/generate", json=body | rng.choice(BAD)).status_code
        return collections.Counter({kind: 1, "wrong": status not in (400, 422)})
    if kind == "disconnect":
        with http.stream("POST", "/generate", json=body | {"stream": True}) as reply:
            next(reply.iter_bytes())
        return collections.Counter([kind])
    answer = http.post("/generate", json=body).raise_for_status().json()
    tokens, meta = len(answer["output_ids"]), answer["meta_info"]
    is_right = tokens == settings["max_new_tokens"]
    if kind != "sampled":
        try:
            if is_simple:
                assert_first_choices(model, prompt, answer["output_ids"])
            else:
                assert_is_models(model, prompt, answer)
        except AssertionError as error:
            print(f"request {number}: {error}")
            is_right = False
    found = {"tokens": tokens, "retractions": meta["num_retractions"], "wrong": not is_right}
    return collections.Counter({kind: 1, **found})


def memory_mib(leader: psutil.Process) -> int:
    return sum(each.memory_full_info().pss for each in [leader, *leader.children(True)]) >> 20


def soak(server, model, requests: int) -> dict:
    counts, memory = collections.Counter(wrong=0), []
    limits = httpx.Limits(max_keepalive_connections=0)
    with (
        httpx.Client(base_url=server.url, timeout=600, trust_env=False, limits=limits) as http,
        ThreadPoolExecutor(CONCURRENCY) as pool,
    ):
        for done, found in enumerate(pool.map(lambda n: send(http, model, n), range(requests)), 1):
            counts.update(found)
            if done % max(1, requests // ROUNDS) == 0:
                memory.append(memory_mib(psutil.Process(server.process.pid)))
                print(f"{done:,} requests, {memory[-1]:,} MiB", flush=True)
        time.sleep(3)  # SGLang audits its pools while idle
        held = sum(rank["num_used_tokens"] for rank in http.get("/v1/loads").json()["loads"])
    steps = {key: speculation(server)[key] for key in ("gears", "direct_steps")}
    return {"counts": dict(counts), "slots_held": held, "memory_mib": memory, **steps}


def faults(result: dict) -> list[str]:
    memory = result["memory_mib"]
    found = {
        "wrong answers": result["counts"]["wrong"],
        "no request was retracted": not result["counts"]["retractions"],
        "KV slots leaked": result["slots_held"],
        "memory grew": memory[-1] > (1 + MOST_GROWTH) * memory[len(memory) // 2 - 1],
    }
    return [fault for fault, happened in found.items() if happened]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=positive, default=2000, metavar="N")
    args = parser.parse_args()
    os.environ.update(ENV)
    torch.set_num_threads(1)
    results = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        spawn = running.enter_context(quickest_spawn())
        target, head = map(str, write_miniatures(local_folder(TARGET), HEAD, scratch))
        model = AutoModelForCausalLM.from_pretrained(target)
        # Under this load the governor mostly steps aside, so a run without it drafts throughout.
        for governor in ("on", "off"):
            ours = Lineup.of(target, head, [*FLAGS, f"--eagle3-governor={governor}"]).ours
            with started([ours], spawn) as [server]:
                wait_until_ready(server)
                results[f"governor {governor}"] = soak(server, model, args.requests)
    save("soak", {"sglang": version("sglang"), "runs": results})
    if found := [f"{name}: {fault}" for name, run in results.items() for fault in faults(run)]:
        raise SystemExit("\n".join(found))


if __name__ == "__main__":
    main()
