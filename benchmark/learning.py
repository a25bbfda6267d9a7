"""Two servers with no folder in common learn the bundled head further, behind a shared prompt.

Then measures what each phase of `learn` costs one server's users. Writes results/learning.json.
"""

import argparse
import contextlib
import itertools
import math
import os
import shutil
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from learners import HEAD_ALONE, KEY, NEW_TOKENS, ROUNDS, learn, learning, send
from machine import save

from sgl_eagle3.bench.contenders import Lineup, started
from sgl_eagle3.bench.figures import accept_length
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.learn.served import Deployment
from sgl_eagle3.learn.states import StateReader
from sgl_eagle3.learn.texts import fetch_traffic, split_traffic
from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.servers.fleet import Fleet
from sgl_eagle3.servers.server import spawn_sglang, wait_until_ready

REPLICAS, SHARED_TOKENS = ("first", "second"), 500
USERS, TURN_SECONDS = 4, 10
TRIAL_REQUESTS = 80  # for each server
UNRECORDED = {"X-Request-Id-No-Record": "1"}


def replica(name, work, flags):
    """With a head and a TMPDIR of its own, and its recording in memory."""
    head = shutil.copytree(HEAD, work / name / "head")
    flags = (*flags, *HEAD_ALONE, "--eagle3-record", "memory", "--admin-api-key", KEY)
    ours = Lineup.of(str(local_folder(TARGET)), str(head), flags).ours
    # Threads that wait for each other spin, which is ruinous once two servers share the cores.
    threads = max(1, len(os.sched_getaffinity(0)) // len(REPLICAS))
    env = {"TMPDIR": str(work / name), "OMP_NUM_THREADS": str(threads)}
    return replace(ours, name=name, env=env)


def system_prompt(server):
    rules = (
        f"Rule {number}: if a customer asks about {topic}, {advice}."
        for number, (advice, topic) in enumerate(
            itertools.product(
                ("be brief and polite", "never ask for a password", "name the next step"),
                ("cards", "transfers", "fees", "refunds", "limits", "cash", "exchange rates")
                + ("top-ups", "identity checks", "lost phones", "statements", "new accounts"),
            ),
            1,
        )
    )
    text = " ".join(["You are the assistant of a bank.", *rules])
    return server.detokenize([server.tokenize_text(text)[:SHARED_TOKENS]])[0]


def shared_round(servers, prompts, unseen, args):
    """Requests pause while the head is fitted, since all three processes share the cores."""

    def lengths():
        return [accept_length(send([s], unseen, UNRECORDED)) for s in servers]

    send(servers, prompts[: args.rows])
    before = lengths()
    later = prompts[args.rows :][: TRIAL_REQUESTS * len(servers)]
    trial_traffic = threading.Thread(target=send, args=(servers, later))

    def on_line(line):
        if line.startswith("100%"):
            trial_traffic.start()

    report = learn(servers, args.work / "heads", args.minutes, on_line)
    trial_traffic.join()
    kept = ("result", "trial", "seconds", "learning_seconds", "longest_silence", "traffic")
    found = {key: report[key] for key in (*kept, "general", "data")}
    heads = [each["head"] for each in report["servers"]]
    return found | {"heads": heads, "accept_length": {"before": before, "after": lengths()}}


@contextlib.contextmanager
def users(server, prompts):
    """Each sends one request after another. Gives each step's time, wait and new tokens."""
    steps, is_over = [], threading.Event()

    def ask(prompts):
        for prompt in itertools.takewhile(lambda _: not is_over.is_set(), itertools.cycle(prompts)):
            last, count = None, 0
            for answer in server.stream(prompt, NEW_TOKENS):
                now = time.monotonic()
                steps.append((now, last and now - last, len(answer.token_ids) - count))
                last, count = now, len(answer.token_ids)

    with ThreadPoolExecutor(USERS) as pool:
        asking = [pool.submit(ask, prompts[user::USERS]) for user in range(USERS)]
        try:
            yield steps
        finally:
            is_over.set()
    for each in asking:
        each.result()


def costs(server, prompts, work):
    """The phases take turns. Fitting is a real `learn`, which is stopped between its turns."""
    served = Deployment.of(Fleet([server.url], KEY).look())
    traffic = split_traffic(fetch_traffic(list(served.servers), time.monotonic() + 60), served)
    reader = StateReader(served.servers, served.fetch(work).plan, work, lambda *_: None)
    texts = [each.text for each in traffic.training]

    def reading():
        del texts[: len(reader.read(texts, time.monotonic() + TURN_SECONDS, math.inf))]

    def fitting():
        process.send_signal(signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        process.send_signal(signal.SIGSTOP)

    phases = {"none": lambda: time.sleep(TURN_SECONDS), "reading": reading, "fitting": fitting}
    turns = {name: [] for name in phases}
    with learning([server], work / "dry-run", 60, "--dry-run") as process:
        next(line for line in process.stderr if "learning: " in line)
        process.send_signal(signal.SIGSTOP)
        with users(server, prompts) as steps:
            time.sleep(TURN_SECONDS)
            for number in range(ROUNDS):
                for name in list(phases)[:: (-1) ** number]:
                    began = time.monotonic()
                    phases[name]()
                    turns[name].append((began, time.monotonic()))
    return {name: [figures(steps, *turn) for turn in each] for name, each in turns.items()}


def figures(steps, began, ended):
    """The tokens of one step come together, so a wait is that between two steps."""
    steps = [step for step in steps if began <= step[0] < ended]
    waits = [wait for _, wait, _ in steps if wait]
    return {
        "tokens_per_second": sum(tokens for _, _, tokens in steps) / (ended - began),
        "p99_wait_ms": 1000 * statistics.quantiles(waits, n=100, method="inclusive")[-1],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("--rows", type=int, default=300, help="to serve first")
    parser.add_argument("--measured", type=int, default=32, help="last rows, never learned")
    parser.add_argument("--minutes", type=float, default=8)
    args, flags = parser.parse_known_args()
    results = {"prompts": Path(args.prompts).name, "launch_flags": flags}
    replicas = [replica(name, args.work, flags) for name in REPLICAS]
    with started(replicas, spawn_sglang) as servers:  # a fork would keep its threads
        wait_until_ready(*servers)
        system = {"role": "system", "content": system_prompt(servers[0])}
        prompts = [servers[0].tokenize([system, *each]) for each in read_prompts(args.prompts)]
        learned, unseen = prompts[: -args.measured], prompts[-args.measured :]
        results["learn"] = shared_round(servers, learned, unseen, args)
        save("learning", results)
        results["costs"] = costs(servers[0], learned[::-1], args.work)
    save("learning", results)


if __name__ == "__main__":
    main()
