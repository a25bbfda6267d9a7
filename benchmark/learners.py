"""What growing.py and learning.py share: traffic for servers, and `learn` with its clock."""

import contextlib
import itertools
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from sgl_eagle3.servers.client import GREEDY, Completion

HEAD_ALONE = ("--eagle3-lookup", "off", "--eagle3-governor", "off")
KEY = "benchmark"
NEW_TOKENS, ROUNDS, IN_FLIGHT = 128, 5, 32
PROGRAM = (sys.executable, "-m", "sgl_eagle3")


def command(*words):
    subprocess.run([*PROGRAM, *map(str, words)], check=True)


def send(servers, prompts, headers=None):
    """To each server in turn."""

    def complete(server, prompt):
        body = {"input_ids": prompt, "sampling_params": GREEDY.params(NEW_TOKENS)}
        reply = http.post(f"{server.url}/generate", json=body)
        return Completion.from_reply(reply.raise_for_status().json())

    http = httpx.Client(headers=headers, timeout=None, trust_env=False)
    with http, ThreadPoolExecutor(IN_FLIGHT) as pool:
        return list(pool.map(complete, itertools.cycle(servers), list(prompts)))


@contextlib.contextmanager
def learning(servers, out, minutes, *more):
    """The process, whose progress comes on its stderr."""
    urls = [server.url for server in servers]
    words = ["learn", *urls, "--out", out, "--minutes", minutes, "--api-key", KEY, "--json", *more]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*PROGRAM, *map(str, words)], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def learn(servers, out, minutes, on_line=lambda line: None):
    """Its report, with how long it took and how long it was silent."""
    began, lines = time.monotonic(), []
    with learning(servers, out, minutes) as process:
        for line in process.stderr:
            lines.append((time.monotonic() - began, line))
            print(line, end="", flush=True)
            on_line(line)
        report = json.load(process.stdout)
        seconds = time.monotonic() - began
    if "traffic" not in report or not report["success"]:
        sys.exit(f"`learn` has failed: {report}")
    start = next(at for at, line in lines if line.startswith("learning from"))
    stop = next(at for at, line in lines if line.startswith("100%"))
    return report | {
        "seconds": seconds,
        "learning_seconds": stop - start,
        "longest_silence": max(b - a for a, b in itertools.pairwise([0, *dict(lines)])),
        "data": (report["head"]["provenance"] or {}).get("data"),
    }
