"""The Dockerfile and the Kubernetes example: linted, held to each other, and run on a CPU."""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import httpx
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sgl_eagle3 import __version__
from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.launch.options import VERSIONS
from sgl_eagle3.servers.server import kill_group, spawn_group, start_server, wait_until_ready
from support import eagle
from support.operating import answer, until
from support.pods import DOCKERFILE, MANIFEST, Pod, build_image, instructions, resources

SERVER, LEARNER = (resources("StatefulSet")[name] for name in ("server", "learner"))
SMALL = ["--max-total-tokens=4096", "--sleep-on-idle", *map(str, eagle.GRAPHS)]


def replica_addresses():
    [port] = resources("Service")[SERVER["serviceName"]]["ports"]
    names = (f"server-{number}.{SERVER['serviceName']}" for number in range(SERVER["replicas"]))
    return [f"{name}:{port['port']}" for name in names]


@pytest.mark.parametrize(
    "words",
    [("hadolint", DOCKERFILE), ("kubernetes-validate", "--strict", MANIFEST)],
    ids=lambda words: words[0],
)
def test_the_linters_find_nothing(words):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(words, check=True, env=os.environ | {"PATH": path})


def needs(package, extras=()):
    for each in map(Requirement, metadata.requires(package) or []):
        if not each.marker or any(each.marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield canonicalize_name(each.name)


def test_the_image_has_a_tested_sglang_which_brings_all_that_we_need():
    assert instructions("FROM") == [f"lmsysorg/sglang:v{VERSIONS[0]}"]
    missing, brought, unread = set(needs("sgl-eagle3", ["train"])), set(), ["sglang"]
    while unread and not missing <= brought:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found = set(needs(unread.pop(0))) - brought
            brought |= found
            unread += found
    assert not missing - brought


def test_every_container_has_our_image_and_a_read_only_root():
    assert f"-t sgl-eagle3:{__version__} " in DOCKERFILE.read_text()
    for pod in (each["template"]["spec"] for each in (SERVER, LEARNER)):
        assert instructions("USER")[0].endswith(f":{pod['securityContext']['fsGroup']}")
        for container in pod["containers"] + pod.get("initContainers", []):
            assert container["image"] == f"sgl-eagle3:{__version__}"
            assert container["securityContext"]["readOnlyRootFilesystem"]


def test_the_services_and_the_learner_reach_every_replica():
    [server], [learner] = (each["template"]["spec"]["containers"] for each in (SERVER, LEARNER))
    [port] = server["ports"]
    assert f"--port={port['containerPort']}" in server["args"]
    for service in resources("Service").values():
        assert service["selector"] == SERVER["template"]["metadata"]["labels"]
        [own] = service["ports"]
        assert (own["port"], own["targetPort"]) == (port["containerPort"], port["name"])
    assert [word for word in learner["args"] if not word.startswith("--")] == replica_addresses()


@contextlib.contextmanager
def serving(pod, log):
    def spawn(flags, env, log):
        return spawn_group([*pod.command(pod.container), *flags], env, log)

    for _ in range(2):  # as after a node's restart
        pod.initialize()
    with start_server(log.stem, SMALL, log, spawn=spawn) as server:
        yield server


@contextlib.contextmanager
def learning(pod, servers, log):
    urls = dict(zip(replica_addresses(), (server.url for server in servers), strict=True))
    words = [urls.get(word, word) for word in pod.command(pod.container)]
    with spawn_group([*words, "--device=cpu"], {}, log) as process:
        try:
            yield process
        finally:
            kill_group(process.pid)
            print(log.read_text())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_the_replicas_get_a_learned_head_with_nothing_writable_but_their_volumes(target, tmp_path):
    image = build_image(tmp_path)
    given = {"TARGET": target.folder, "SGLANG_ADMIN_API_KEY": eagle.ADMIN[1]}
    names = [f"server-{number}" for number in range(SERVER["replicas"])]
    pods = {name: Pod(SERVER, image, tmp_path / name, given, [target.folder]) for name in names}
    learner = Pod(LEARNER, image, tmp_path / "learner", given)  # which cannot see the target
    current = tmp_path / "learner/home/heads/current"
    with contextlib.ExitStack() as running:
        servers = [
            running.enter_context(serving(pod, tmp_path / f"{name}.log"))
            for name, pod in pods.items()
        ]
        wait_until_ready(*servers, timeout=900)
        for pod, server in zip(pods.values(), servers, strict=True):
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                route = pod.container[probe]["httpGet"]["path"]
                assert httpx.get(server.url + route, timeout=60).status_code == 200
            assert httpx.post(f"{server.url}/eagle3/swap", json={}).status_code == 401
            assert eagle.status(server)["mode"] == "graph"

        def heads():
            return {eagle.status(server)["head"]["id"] for server in servers}

        def send(count=20):
            for server in servers:
                answer(server, torch.randint(200, (count, 6)).tolist(), 24)

        def send_while_on_trial():
            assert process.poll() is None
            if any(eagle.status(server)["on_trial"] for server in servers):
                send()
            time.sleep(1)

        [blank] = heads()
        torch.manual_seed(0)
        send(150)
        process = running.enter_context(learning(learner, servers, tmp_path / "learner.log"))
        until(lambda: blank not in heads(), send_while_on_trial, seconds=900)
        until(lambda: heads() == {identify(current).id}, send_while_on_trial, seconds=900)
