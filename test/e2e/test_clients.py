"""Real clients get from the speculating server what they get from a plain one."""

import functools
import json
import subprocess
import sys
import time

import openai
import pytest

from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.servers.server import wait_until_ready
from support import eagle

CONTEXT = 192
QUESTION = [{"role": "user", "content": "List the first eight planets, with commas between them."}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "is_large": {"type": "boolean"}},
    "required": ["city", "is_large"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def servers(launch):
    model = ["--model-path", local_folder(TARGET), "--context-length", CONTEXT, "--sleep-on-idle"]
    model += ["--max-total-tokens", 2048, "--cuda-graph-bs-decode", 1, 2]
    head = ["--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", HEAD]
    with (
        launch.started(*model) as plain,
        launch.started(*model, *head, *eagle.LOOKUP, *eagle.GOVERNOR, env=eagle.SWITCHING) as ours,
    ):
        wait_until_ready(plain, ours)
        yield plain, ours
        assert eagle.status(ours)["mode"] == "graph" and len(eagle.sizes_used(ours)) > 1


def chat(server, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    usual = {"model": "default", "messages": QUESTION, "temperature": 0, "max_tokens": 32}
    return client.chat.completions.create(**usual | options)


def same_choices(servers, **options):
    plain, ours = (chat(server, **options) for server in servers)
    assert ours.choices == plain.choices
    assert ours.usage.completion_tokens == plain.usage.completion_tokens
    return ours.choices


@pytest.fixture(scope="module")
def usual_text(servers):
    return same_choices(servers)[0].message.content


def streamed(server, **options):
    chunks = [chunk.choices[0] for chunk in chat(server, stream=True, **options) if chunk.choices]
    return "".join(chunk.delta.content or "" for chunk in chunks), chunks[-1].finish_reason


def test_streaming(servers, usual_text):
    assert streamed(servers[1]) == streamed(servers[0])
    assert streamed(servers[1])[0] == usual_text


@pytest.mark.parametrize("start", [10, 25, 40])
def test_stop_strings(servers, usual_text, start):
    stop = usual_text[start : start + 7]
    [choice] = same_choices(servers, stop=[stop])
    assert (choice.message.content, choice.finish_reason) == (usual_text.split(stop)[0], "stop")
    assert streamed(servers[1], stop=[stop]) == (choice.message.content, "stop")


def completed(server, prompt, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    stream = client.completions.create(
        model="default", prompt=prompt, temperature=0, stream=True, **options
    )
    return "".join(chunk.choices[0].text for chunk in stream)


def test_the_earliest_stop_wins(servers):
    prompt = "one two three four five six. " * 4 + "one"
    assert completed(servers[1], prompt, stop=[" five", " three"]) == " two"


def test_characters_of_several_tokens_are_streamed_once(servers):
    plain, ours = (completed(s, "你好，世界。今天天气很好。" * 4, max_tokens=40) for s in servers)
    assert ours == plain and plain.startswith("你好，世界")


def test_logprobs(servers):
    replies = (chat(server, logprobs=True, top_logprobs=3) for server in servers)
    plain, ours = (
        [(top.token, top.logprob) for t in r.choices[0].logprobs.content for top in t.top_logprobs]
        for r in replies
    )
    assert ours == [(token, pytest.approx(logprob, abs=5e-4)) for token, logprob in plain]


def test_a_stream_has_the_logprobs_of_its_text(servers, usual_text):
    short = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    for options in (short, {"stop": [" " + usual_text.split()[4]]}):
        stream = chat(servers[1], stream=True, logprobs=True, **options)
        chunks = [chunk.choices[0] for chunk in stream if chunk.choices]
        tokens = [each.token for c in chunks if c.logprobs for each in c.logprobs.content]
        assert "".join(tokens) == chat(servers[0], **options).choices[0].message.content
        assert chunks[-1].finish_reason == "stop"


def test_several_choices(servers, usual_text):
    assert [choice.message.content for choice in same_choices(servers, n=2)] == [usual_text] * 2
    sampled = chat(servers[1], n=3, temperature=1.5, max_tokens=12).choices
    assert len({choice.message.content for choice in sampled}) > 1


def test_a_json_schema(servers):
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    [choice] = same_choices(servers, response_format=wanted, max_tokens=64)
    assert json.loads(choice.message.content).keys() == CITY["properties"].keys()


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 1.5},
        {"presence_penalty": 2.0},
        {"extra_body": {"repetition_penalty": 1.6}, "frequency_penalty": -0.3},
    ],
    ids=["frequency", "presence", "repetition"],
)
def test_penalties(servers, usual_text, options):
    assert same_choices(servers, **options)[0].message.content != usual_text


def test_a_least_length(servers):
    short = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    [stopped] = same_choices(servers, **short)
    [longer] = same_choices(servers, **short, extra_body={"min_tokens": 20})
    assert len(longer.message.content) > len(stopped.message.content)


def test_min_p(servers, usual_text):
    narrow = chat(servers[1], temperature=2, extra_body={"min_p": 1.0})
    assert narrow.choices[0].message.content == usual_text


def test_a_client_that_leaves_frees_its_request(servers, usual_text):
    ours = servers[1]
    before = sum(gear["batches"] for gear in eagle.status(ours)["gears"])
    with chat(ours, stream=True, max_tokens=120, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    deadline = time.monotonic() + 30
    while not eagle.flushes(ours):
        assert time.monotonic() < deadline
    assert sum(gear["batches"] for gear in eagle.status(ours)["gears"]) - before < 40
    assert chat(ours).choices[0].message.content == usual_text


def test_the_context_limit(servers):
    long = [{"role": "user", "content": "Count: " + " ".join(map(str, range(45)))}]
    ask = functools.partial(chat, messages=long, max_tokens=None, extra_body={"ignore_eos": True})
    plain, ours = map(ask, servers)
    assert (ours.choices, ours.usage.total_tokens) == (plain.choices, plain.usage.total_tokens)
    room = CONTEXT - plain.usage.prompt_tokens
    assert ask(servers[1], max_tokens=room).choices == plain.choices
    for server in servers:
        with pytest.raises(openai.BadRequestError, match="context length"):
            ask(server, max_tokens=room + 1)


@pytest.mark.slow
def test_sglangs_serving_benchmark(servers, tmp_path):
    ours, results = servers[1], tmp_path / "results.jsonl"
    flags = "--backend sglang --dataset-name random-ids --tokenize-prompt --num-prompts 6"
    flags += " --random-input-len 24 --random-output-len 16 --random-range-ratio 1"
    command = [sys.executable, "-m", "sglang.benchmark.serving", *flags.split()]
    subprocess.run([*command, "--base-url", ours.url, "--output-file", results], check=True)
    result = json.loads(results.read_text())
    assert (result["completed"], result["total_output_tokens"]) == (6, 6 * 16)
