"""Serves a file of prompts, runs `sgl-eagle3 learn`, and compares both heads on its last rows.

Writes results/learning.json. What WORK holds already is not done again.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from machine import save

from sgl_eagle3.bench.contenders import Contender, Lineup, started
from sgl_eagle3.bench.figures import accept_length
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.servers.fork_server import quickest_spawn
from sgl_eagle3.servers.server import wait_until_ready

CONFIGURATIONS = {
    "head-alone": ("--eagle3-lookup", "off", "--eagle3-governor", "off"),
    "defaults": (),
}
KEY = "benchmark"
NEW_TOKENS, ROUNDS = 128, 5
IN_FLIGHT = 16  # while the recording is filled; all else goes one request at a time
SECONDS_BETWEEN_REQUESTS, ROWS_BEFORE = 15, 48


def send(server, prompts, count):
    for prompt in itertools.islice(prompts, count):
        server.complete([prompt], NEW_TOKENS)


def learn(server, prompts, out, minutes):
    """While a few requests keep coming."""
    words = ["learn", server.url, "--out", out, "--minutes", minutes, "--api-key", KEY]
    command = [sys.executable, "-m", "sgl_eagle3", *map(str, words), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while True:
            try:
                return json.loads(process.communicate(timeout=SECONDS_BETWEEN_REQUESTS)[0])
            except subprocess.TimeoutExpired:
                send(server, prompts, 1)


def compare(servers, prompts):
    """They take turns at each prompt, and a round is a fifth of the prompts."""
    answers = {server.name: [] for server in servers}
    for number, prompt in enumerate(prompts):
        for server in servers[:: (-1) ** number]:
            answers[server.name].append(server.answer(prompt, NEW_TOKENS, cache_salt="measured"))
    speeds = {
        name: [speed(all_of_them[number::ROUNDS]) for number in range(ROUNDS)]
        for name, all_of_them in answers.items()
    }
    pairs = zip(answers["old"], answers["new"], strict=True)
    return {
        "accept_length": {name: accept_length(answers[name]) for name in answers},
        "tokens_per_second": speeds,
        "speedup": statistics.median(
            new / old for new, old in zip(speeds["new"], speeds["old"], strict=True)
        ),
        "same_answers": sum(old.token_ids == new.token_ids for old, new in pairs),
    }


def speed(answers):
    return sum(len(each.token_ids) for each in answers) / sum(each.seconds for each in answers)


def serve_and_learn(args, conversations, spawn):
    record = args.work / "record"
    flags, is_filled = ("--eagle3-record", str(record), "--admin-api-key", KEY), record.exists()
    with started([Lineup.of(str(local_folder(TARGET)), str(HEAD), flags).ours], spawn) as [server]:
        wait_until_ready(server)
        prompts = list(map(server.tokenize, conversations))
        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            first = [] if is_filled else prompts[: args.rows]
            list(pool.map(lambda prompt: server.complete([prompt], NEW_TOKENS), first))
        print("the recording is filled", flush=True)
        later = iter(prompts[args.rows :])
        send(server, later, ROWS_BEFORE)
        began = time.monotonic()
        report = learn(server, later, args.work / "heads", args.minutes)
        minutes = (time.monotonic() - began) / 60
    learned = {key: report[key] for key in ("result", "traffic", "general")}
    return learned | {"minutes": minutes, "data": report["head"]["provenance"]["data"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("work", type=Path)
    parser.add_argument("--rows", type=int, default=1100, help="to serve first")
    parser.add_argument("--measured", type=int, default=200, help="rows to compare the heads on")
    parser.add_argument("--minutes", type=float, default=13)
    args = parser.parse_args()
    conversations, done = read_prompts(args.prompts), args.work / "learned.json"
    with quickest_spawn() as spawn:
        if not done.exists():
            learned = serve_and_learn(args, conversations[: -args.measured], spawn)
            done.write_text(json.dumps(learned))
        results = {"prompts": Path(args.prompts).name, "learn": json.loads(done.read_text())}
        # On a server each, since a swap back to the old head would fail its trial.
        heads = {"old": HEAD, "new": args.work / "heads" / "current"}
        for configuration, flags in CONFIGURATIONS.items():
            lineups = {
                name: Lineup.of(str(local_folder(TARGET)), str(head), flags)
                for name, head in heads.items()
            }
            pair = [Contender(name, lineup.ours.flags) for name, lineup in lineups.items()]
            with started(pair, spawn) as servers:
                wait_until_ready(*servers)
                prompts = list(map(servers[0].tokenize, conversations[-args.measured :]))
                results[configuration] = compare(servers, prompts)
            print(json.dumps(results), flush=True)
    save("learning", results)


if __name__ == "__main__":
    main()
