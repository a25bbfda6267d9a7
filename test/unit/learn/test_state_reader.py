"""Which hidden states `learn` asks for, and what it makes of them."""

import math
import random
import threading
import time
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from sgl_eagle3.findings import refusal
from sgl_eagle3.learn.states import StateReader
from sgl_eagle3.learn.texts import fetch_traffic
from sgl_eagle3.model import Head
from sgl_eagle3.model.drafter import Drafter
from sgl_eagle3.samples import Sample, states_of
from sgl_eagle3.servers.connection import Overloaded, Unreachable
from sgl_eagle3.traffic.segments import Exchange
from sgl_eagle3.train.design import plan_new_head
from support import tiny

SYSTEM = tiny.prompts(160)[0]


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return plan_new_head(tiny.Target(tmp_path_factory.mktemp("target")).folder, None, None)


def true_states(tokens, width):
    """Each depends on all the tokens up to it, as a target's does."""
    sums = (torch.tensor(tokens) + 1).mul(torch.arange(1, len(tokens) + 1)).cumsum(0)
    return (sums[:, None] * torch.arange(1, width + 1) % 251 / 251).bfloat16()


class Server:
    url = "http://a.invalid:1"

    def __init__(self, plan, fault=lambda texts: None, is_busy=False):
        self.width, self.fault, self.is_busy = plan.fc_in + plan.hidden_size, fault, is_busy
        self.tokens = 0

    def hidden_states(self, texts, starts):
        self.fault(texts)
        found = [true_states(t, self.width)[s:] for t, s in zip(texts, starts, strict=True)]
        self.tokens += sum(map(len, found))
        return safetensors.torch.save({str(i): each for i, each in enumerate(found)}), self.is_busy


def chats(count, turns=1, seed=0):
    rng, texts = random.Random(seed), []
    for _ in range(count):
        history = SYSTEM
        for _ in range(turns):
            prompt = history + rng.choices(range(200), k=rng.randint(1, 40))
            history = prompt + rng.choices(range(200), k=rng.randint(2, 40))
            texts.append(Sample(torch.tensor(history), None, len(prompt)))
    return rng.sample(texts, len(texts))


def read(servers, plan, texts, folder=None, seconds=30, most_bytes=math.inf):
    reader = StateReader(servers, plan, folder, lambda *_: None)
    return reader.read(texts, time.monotonic() + seconds, most_bytes)


@pytest.mark.parametrize(("window", "layers"), [(None, 1), (1, 1), (17, 1), (40, 2)])
def test_a_head_drafts_from_the_cut_text_as_from_the_whole(plan, tmp_path, window, layers):
    plan, texts = replace(plan, draft_window=window, layers=layers), chats(6, turns=3)
    found = read(servers := [Server(plan), Server(plan)], plan, texts, tmp_path)
    assert list(found) == list(range(len(texts))) and not list(tmp_path.iterdir())
    torch.manual_seed(0)
    rows = torch.randn(plan.vocab_size, plan.hidden_size)
    drafter = Drafter(Head(plan), rows, rows, torch.arange(len(rows)))
    for text, cut in zip(texts, found.values(), strict=True):
        whole = replace(text, states=true_states(text.tokens[:-1].tolist(), servers[0].width))
        assert states_of(cut).equal(whole.states[-len(cut.tokens) + 1 :])
        assert cut.prompt_length < (window * layers + 16 if window else math.inf)
        for ours, theirs in zip(*(drafter.unroll([s], 3) for s in (cut, whole)), strict=True):
            torch.testing.assert_close(ours.output, theirs.output, atol=1e-3, rtol=1e-3)


def test_a_shared_prompt_is_read_once(plan):
    texts, server = chats(50), Server(plan)
    assert len(read([server], plan, texts)) == 50
    assert server.tokens == len(SYSTEM) + sum(len(t.tokens) - 1 - len(SYSTEM) for t in texts)


def test_a_full_queue_is_waited_for_and_a_lost_server_leaves_its_texts_to_others(plan, monkeypatch):
    monkeypatch.setattr("sgl_eagle3.learn.states.RETRY_SECONDS", 0)
    is_gone = threading.Event()

    def short_queue(texts):
        is_gone.wait()
        if len(texts) > 2:
            raise Overloaded("full", "wait")

    def gone(_):
        is_gone.set()
        raise Unreachable("gone", "start it")

    assert len(read([Server(plan, gone), Server(plan, short_queue)], plan, chats(40))) == 40
    with pytest.raises(Unreachable):
        read([Server(plan, gone)], plan, chats(4))


@pytest.mark.parametrize("error", [Unreachable("gone", "start it"), refusal("gone", "mend it")])
def test_a_server_that_fails_last_is_named_and_costs_no_text(plan, error, capsys):
    has_a_text = threading.Event()

    def fail_late(_):
        has_a_text.set()
        time.sleep(0.2)
        raise error

    servers = [Server(plan, fail_late), Server(plan, lambda _: has_a_text.wait())]
    assert len(read(servers, plan, chats(10))) == 10
    assert capsys.readouterr().out == "going on without http://a.invalid:1: gone\n"


def test_servers_that_share_a_recording_give_as_much_of_it_as_one(plan, monkeypatch):
    monkeypatch.setattr("sgl_eagle3.learn.texts._MOST_TOKENS", 160)
    servers = [Server(plan) for _ in range(4)]
    for server in servers:
        server.traffic = lambda: (Exchange(end, [1, 2], [3, 4]) for end in range(999, 0, -1))
    found = fetch_traffic(servers, time.monotonic() + 30)
    assert [each.time for each in found] == list(range(999, 955, -1))


def test_reading_ends_with_the_room_and_does_not_wait_for_a_server_that_hangs(plan):
    assert list(read([Server(plan)], plan, chats(40), most_bytes=1)) == [0]
    released = threading.Event()
    try:
        assert read([Server(plan, lambda _: released.wait())], plan, chats(4), seconds=0.05) == {}
    finally:
        released.set()


def test_a_busy_server_gets_short_calls_and_three_times_as_long_a_rest(plan, monkeypatch):
    clock, calls = [0.0], []

    def prefill(texts):
        calls.append(len(texts))
        clock[0] += 0.1 * len(texts)

    def sleep(seconds):
        clock[0] += seconds

    fake_time = type("Time", (), {"monotonic": lambda: clock[0], "sleep": sleep})
    for module in ("states", "sources"):
        monkeypatch.setattr(f"sgl_eagle3.learn.{module}.time", fake_time)
    reader = StateReader([Server(plan, prefill, is_busy=True)], plan, None, lambda *_: None)
    assert len(reader.read(chats(200), 1000, math.inf)) == 200
    assert clock[0] == pytest.approx(4 * 0.1 * 200)
    assert 1.5 < sum(calls[5:]) / len(calls[5:]) < 3
