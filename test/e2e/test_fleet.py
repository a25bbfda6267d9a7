"""Real servers behind SGLang's own router, each with folders of its own, and under steady load."""

import contextlib
import itertools
import json
import random
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.learn import heads, run
from sgl_eagle3.servers.client import Client
from sgl_eagle3.servers.connection import AdminClient, loopback
from sgl_eagle3.servers.fleet import Fleet
from sgl_eagle3.servers.server import kill_group, reserved_port, spawn_group, wait_until_ready
from sgl_eagle3.testing.lossless import assert_first_choices
from support import eagle
from support.eagle import ADMIN, flags
from support.operating import answer, command, report, until

pytestmark = pytest.mark.slow
pytest.importorskip("sglang_router", reason="run `make test-slow`")


class Replicas:
    """Three. One that is killed comes back at its address, with the head of its launch."""

    def __init__(self, stack, launch, target, head, folder):
        self._stack, self._launch, self.servers = stack, launch, []
        for home in (folder / name for name in "abc"):
            own = flags(target, shutil.copytree(head.folder, home / "head"), graphs=eagle.EAGER)
            own[1] = shutil.copytree(target.folder, home / "target")
            own += [*ADMIN, "--eagle3-record", home / "record", "--served-model-name", "tiny"]
            self.servers.append(stack.enter_context(launch.started(*own)))
        wait_until_ready(*self.servers)

    def at(self, url):
        return next(server for server in self.servers if server.url == url)

    def kill(self, server):
        kill_group(server.process.pid)
        server.process.wait()

    def revive(self):
        for server in self.servers:
            if server.process.poll() is not None:
                words = [*server.flags, "--host", "127.0.0.1", "--port", str(server.port)]
                server.process = self._launch.fork(words, {}, server.log_path)
                self._stack.callback(kill_group, server.process.pid)
        wait_until_ready(*self.servers)

    def heads(self):
        return [eagle.status(server)["head"]["id"] for server in self.servers]


@contextlib.contextmanager
def routed(servers, log):
    with reserved_port() as port, reserved_port() as metrics_port:
        words = [sys.executable, "-m", "sglang_router.launch_router", "--policy", "round_robin"]
        words += ["--host", "127.0.0.1", "--port", port, "--disable-health-check"]
        words += ["--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port]
        words += ["--disable-circuit-breaker", "--worker-urls", *(each.url for each in servers)]
        process = spawn_group(list(map(str, words)), {}, log)
        try:
            router = Client("router", loopback(port))
            until(lambda: command("status", router).out.count("http://") == len(servers))
            yield router
        finally:
            kill_group(process.pid)
            process.wait()


@contextlib.contextmanager
def steady_requests(router, target):
    """None may fail, and a sample of the replies is held to transformers."""
    is_over, replies, draw = threading.Event(), [], random.Random(0)

    def keep_asking():
        while not is_over.wait(0.5):
            prompts = [draw.choices(range(200), k=6) for _ in range(32)]
            replies.extend(zip(prompts, answer(router, prompts, 32), strict=True))

    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(keep_asking)
        try:
            yield lambda: client.result() if client.done() else len(replies)
        finally:
            is_over.set()
    client.result()
    assert {len(reply["output_ids"]) for _, reply in replies} == {32}
    for prompt, reply in replies[::50]:
        assert_first_choices(target.model, prompt, reply["output_ids"])


@pytest.fixture(scope="module")
def weak(head_of):
    return head_of("llama", updates=15)


@pytest.fixture(scope="module")
def fleet(launch, target, weak, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with contextlib.ExitStack() as stack:
        replicas = Replicas(stack, launch, target, weak, folder)
        yield replicas, stack.enter_context(routed(replicas.servers, folder / "router.log"))


def test_an_opt_out_passes_the_router(fleet):
    def recorded_of_each_route(headers):
        for route, body in {
            "generate": {"text": "a", "sampling_params": {"max_new_tokens": 3}},
            "v1/completions": {"prompt": "a", "max_tokens": 3},
            "v1/chat/completions": {
                "messages": [{"role": "user", "content": "a"}],
                "max_tokens": 3,
            },
            "v1/responses": {"input": "a", "max_output_tokens": 16, "stream": False},
        }.items():
            body["model"], url = "tiny", f"{router.url}/{route}"
            httpx.post(url, json=body, headers=headers, timeout=60).raise_for_status()
        return sum(eagle.status(each)["recording"]["finished"] for each in replicas.servers)

    replicas, router = fleet
    first, declined, last = map(recorded_of_each_route, ({}, eagle.UNRECORDED, {}))
    assert (declined, last) == (first, first + 4)


def test_a_bad_head_stops_at_one_server_and_a_good_one_reaches_all(
    fleet, target, weak, head, head_of
):
    replicas, router = fleet
    with steady_requests(router, target) as answered:
        until(lambda: answered() > 100, seconds=300)
        assert report("swap", router, head_of("llama", updates=0).folder)["trial"] == "rolled_back"
        swaps = [eagle.status(each)["swaps"].get("swapped", 0) for each in replicas.servers]
        assert sorted(swaps) == [0, 0, 1]
        assert report("swap", router, head.folder)["trial"] == "passed"
        assert replicas.heads() == [identify(head.folder).id] * 3

        assert command("swap", replicas.servers[0], "--rollback").status == 0
        assert "heads-differ" in command("status", router).out
        assert command("swap", router, "--rollback").status == 0
        assert replicas.heads() == [identify(weak.folder).id] * 3


def test_learning_survives_a_death_in_each_phase(fleet, target, tmp_path, monkeypatch):
    (replicas, router), out, deaths = fleet, tmp_path / "heads", []
    monkeypatch.setattr("os.nice", lambda _: 0)
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)
    one_at_a_time, calls = threading.Lock(), itertools.count()

    def die(phase, server):
        """The one that died before is back by then, so that two always serve."""
        with one_at_a_time:
            if phase not in deaths:
                deaths.append(phase)
                replicas.revive()
                replicas.kill(replicas.at(server.url))

    def traffic(server, usual=AdminClient.traffic):
        exchanges = usual(server)
        die("fetching", server)  # between the list of its pages and the first page
        return exchanges

    def hidden_states(server, *texts, usual=AdminClient.hidden_states):
        if next(calls) >= 2:
            die("reading", server)
        return usual(server, *texts)

    def fit(*arguments, usual=run.fit, **options):
        die("fitting", replicas.servers[0])
        return usual(*arguments, **options)

    def upload(server, *arguments, usual=AdminClient.upload, **options):
        die("rollout" if (out / "current").resolve().name == "head-0001" else "delivery", server)
        reply = usual(server, *arguments, **options)
        die("trial", server)
        return reply

    for owner, stand_in in (
        *((AdminClient, f) for f in (traffic, hidden_states, upload)),
        (run, fit),
    ):
        monkeypatch.setattr(owner, stand_in.__name__, stand_in)
    with steady_requests(router, target) as answered:
        until(lambda: answered() > 200, seconds=300)
        said = command("learn", router, "--out", out, "--minutes", 60, "--json")
        assert deaths == ["fetching", "reading", "fitting", "delivery", "trial", "rollout"], said
        learned = json.loads(said.out)
        assert (learned["result"], learned["trial"]) == ("swapped", "passed")
        assert learned["head"] == identify(out / "current").to_json()
        assert [each["state"] for each in learned["servers"]].count("down") == 1

        replicas.revive()
        with heads.open_head_folder(out) as folder:  # as --watch does
            folder.catch_up(Fleet([router.url], ADMIN[1]), print)
        assert replicas.heads() == [learned["head"]["id"]] * 3
