"""What `learn` fetches from a real server: its target's hidden states, and its recording."""

import re

import httpx
import pytest
import safetensors.torch
import torch

from sgl_eagle3.findings import Refusal
from sgl_eagle3.servers.connection import MOST_TOKENS, AdminClient
from support import eagle, tiny
from support.eagle import ADMIN, flags
from support.operating import answer, read_newest_first, unchanged_replies, until

slow = pytest.mark.slow


def assert_states(admin, head, texts, starts):
    stored = safetensors.torch.load(admin.hidden_states(texts, starts)[0])
    for index, (text, start) in enumerate(zip(texts, starts, strict=True)):
        taps, _ = head.target.states(torch.tensor([text]), head.plan.taps)
        found = stored[str(index)]
        torch.testing.assert_close(found[:, : head.plan.fc_in], taps[0, start:].bfloat16())
        assert found.shape[1] == head.plan.fc_in + tiny.HIDDEN


def assert_the_cache_serves_up_to_the_start(server, admin, head):
    def prefilled(kind):
        return sum(map(int, re.findall(rf"#{kind}-token: (\d+)", server.log[logged:])))

    text, unseen = [7, *tiny.prompts(149)[0]], [8, *tiny.prompts(49)[0]]
    answer(server, [text], 4)
    logged = len(server.log)
    assert_states(admin, head, [text], [100])
    until(lambda: prefilled("new") + prefilled("cached") == 150)
    assert prefilled("new") == 51  # under EAGLE the cache matches pairs of tokens

    assert_states(admin, head, [unseen, text[:40] + unseen], [45, 70])
    admin.act("answer", input_ids=[unseen], max_new_tokens=3)
    assert answer(server, [unseen], 1)[0]["meta_info"]["cached_tokens"] == 0


def assert_gives_its_traffic(server, admin):
    def written():
        return sum(each["recording"]["written"] for each in eagle.statuses(server))

    until(lambda: written() == sum(s["recording"]["finished"] for s in eagle.statuses(server)))
    before, prompts = written(), [[9, 9, number] for number in range(6)]
    answers = [answer(server, [prompt], 5)[0]["output_ids"] for prompt in prompts]
    until(lambda: written() == before + 6)
    traffic = admin.traffic()
    answer(server, [[1, 2, 3]], 5)
    until(lambda: written() == before + 7)
    kept = [(each.prompt, each.answer) for each in traffic]
    assert kept[5::-1] == list(zip(prompts, answers, strict=True)) and len(kept) == before + 6
    for route in ("traffic", "traffic_page"):
        assert httpx.post(f"{server.url}/eagle3/{route}", json={}).status_code == 401


@pytest.mark.both_versions
@pytest.mark.parametrize(
    ("more", "env", "place"),
    [
        (("--enable-mixed-chunk",), {"TEST_OVERLAP": "1"}, "memory"),
        pytest.param(("--tp-size", 2, "--disable-radix-cache"), {}, None, marks=slow),
        pytest.param(eagle.dp_attention(), {}, None, marks=slow),
    ],
    ids=["overlap", "two-ranks", "dp-attention"],
)
def test_the_server_gives_its_states_and_its_traffic(launch, head_of, tmp_path, more, env, place):
    head = head_of("qwen3_moe" if "--attn-dp-size" in more else "llama")
    target, texts = head.target, tiny.prompts(70, 3, 33, 70)
    more += ("--chunked-prefill-size", 32, "--eagle3-record", place or tmp_path)
    with launch(*flags(target, head), *ADMIN, *more, env=env) as server:
        admin = AdminClient(server.url, ADMIN[1])
        answer(server, texts[:1], 1)  # what is cached past a start must be computed all the same
        with unchanged_replies(server, tiny.prompts(5, 6), 60):
            assert_states(admin, head, texts, [0, 2, 32, 41])
        until(lambda: not admin.hidden_states(texts)[1])
        if "--tp-size" not in more:
            assert_the_cache_serves_up_to_the_start(server, admin, head)
        assert_gives_its_traffic(server, admin)

        many = [texts[0] * 4] * 64
        assert sum(map(len, many)) > MOST_TOKENS
        for bad in ([[10**6]], [[-1]], [[1] * 600], many):
            with pytest.raises(Refusal):
                admin.hidden_states(bad)
        with pytest.raises(Refusal, match="only a trainer's"):
            admin.act("hidden_states", input_ids=[[1]], into=f"/proc/{server.process.pid}/fd/1")
        for starts in ([2], [], [0, 0]):
            with pytest.raises(Refusal, match="starts"):
                admin.hidden_states([[1, 2]], starts)
        if "--tp-size" not in more:
            answer(server, many[:1], 1)
            assert len(safetensors.torch.load(admin.hidden_states(many, [279] * 64)[0])) == 64
        eagle.assert_lossless(server, target)


@slow
@pytest.mark.both_versions
def test_a_plain_server_records_all_but_those_who_opt_out(launch, target, tmp_path):
    def ask_on_every_route(**headers):
        model, settings = {"model": str(target.folder)}, {"max_new_tokens": 3}
        chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3, **model}
        for route, body in (
            ("generate", {"input_ids": [1, 2]}),
            ("generate", {"input_ids": [[1, 2]], "sampling_params": [settings]}),
            ("v1/completions", {"prompt": "a", "max_tokens": 3, **model}),
            ("v1/chat/completions", chat),
            ("v1/messages", chat),
            ("v1/responses", {"input": "a", "max_output_tokens": 16, **model}),
        ):
            reply = httpx.post(f"{server.url}/{route}", json=body, headers=headers, timeout=60)
            reply.raise_for_status()

    recording = ("--eagle3-record", tmp_path, "--skip-server-warmup")
    with launch(*flags(target), *recording) as server:
        ask_on_every_route(**eagle.UNRECORDED)
        assert eagle.status(server)["recording"]["finished"] == 0
        for route in ("traffic", "traffic_page", "files"):  # it has no admin key
            assert httpx.post(f"{server.url}/eagle3/{route}").status_code in (401, 403)
        ask_on_every_route()
        [last] = eagle.assert_lossless(server, target, [[4, 5, 6]], [9])
        until(lambda: eagle.status(server)["recording"]["written"] == 7)
        report = eagle.status(server)
        assert (report["state"], eagle.codes(server)) == ("plain", ["records-only"])
    newest, *_ = read_newest_first(tmp_path, report["recording"]["target"])
    assert (newest.prompt, newest.answer) == ([4, 5, 6], last["output_ids"])
