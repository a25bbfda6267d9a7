"""Serves a file of prompts, runs `sgl-eagle3 learn`, and compares both heads on the last 200 rows.

Writes results/learning-CONFIGURATION.json. The run with the head alone also draws learning.png.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from machine import RESULTS, save
from matplotlib.figure import Figure

from sgl_eagle3.bench.contenders import Lineup, started
from sgl_eagle3.bench.figures import accept_length
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.servers.admin import AdminClient
from sgl_eagle3.servers.fork_server import quickest_spawn
from sgl_eagle3.servers.server import wait_until_ready

CONFIGURATIONS = {
    "head-alone": ("--eagle3-lookup", "off", "--eagle3-governor", "off"),
    "defaults": (),
}
KEY = "benchmark"
NEW_TOKENS, MEASURED_ROWS, ROUNDS = 128, 200, 5
IN_FLIGHT, SECONDS_BETWEEN_REQUESTS = 8, 10  # before and after learning, and during it
ROWS_AFTER, WINDOW = 96, 32


class Traffic:
    def __init__(self, server, prompts):
        self.server, self.prompts, self.start = server, iter(prompts), time.monotonic()
        self.answers = []  # each with the minute at which it ended

    @property
    def minute(self):
        return (time.monotonic() - self.start) / 60

    def send(self, count):
        def one(prompt):
            [answer] = self.server.complete([prompt], NEW_TOKENS)
            self.answers.append((self.minute, answer))

        with ThreadPoolExecutor(IN_FLIGHT) as pool:
            list(pool.map(one, itertools.islice(self.prompts, count)))


def learn(traffic, out, minutes):
    """While a few requests keep coming."""
    words = ["learn", traffic.server.url, "--out", out, "--minutes", minutes, "--api-key", KEY]
    command = [sys.executable, "-m", "sgl_eagle3", *map(str, words), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while True:
            try:
                return json.loads(process.communicate(timeout=SECONDS_BETWEEN_REQUESTS)[0])
            except subprocess.TimeoutExpired:
                traffic.send(1)


def compare(server, heads, prompts):
    """One request at a time. In each round, both heads answer the same fifth of the prompts."""
    admin, answers = AdminClient(server.url, KEY), {name: [] for name in heads}
    speeds = {name: [] for name in heads}
    for number in range(ROUNDS):
        for name in sorted(heads, reverse=number % 2):
            admin.act("swap", head=str(heads[name]))
            some = [server.answer(each, NEW_TOKENS, name) for each in prompts[number::ROUNDS]]
            answers[name] += some
            speeds[name].append(sum(len(a.token_ids) for a in some) / sum(a.seconds for a in some))
    pairs = zip(answers["old"], answers["new"], strict=True)
    return {
        "accept_length": {name: accept_length(answers[name]) for name in heads},
        "tokens_per_second": speeds,
        "speedup": statistics.median(
            new / old for new, old in zip(speeds["new"], speeds["old"], strict=True)
        ),
        "same_answers": sum(old.token_ids == new.token_ids for old, new in pairs),
        "swaps": admin.replicas()[0]["swaps"],
    }


def plot(answers, began, swapped):
    figure = Figure(figsize=(9, 3), layout="constrained")
    axes = figure.subplots()
    before = [each for each in answers if each[0] <= swapped]
    for label, part in (("bundled head", before), ("learned head", answers[len(before) :])):
        windows = [part[at : at + WINDOW] for at in range(len(part) - WINDOW + 1)]
        lengths = [accept_length([answer for _, answer in window]) for window in windows]
        axes.plot([window[-1][0] for window in windows], lengths, label=label)
    axes.axvspan(began, swapped, color="0.92", label="sgl-eagle3 learn")
    axes.axvline(swapped, color="0.3", linestyle=":", label="swap")
    axes.set(xlabel="minutes", ylabel=f"accept length, last {WINDOW} requests", ylim=(1, None))
    axes.legend(frameon=False, loc="lower left", ncols=4)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(RESULTS / "learning.png", dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("configuration", choices=CONFIGURATIONS)
    parser.add_argument("--rows", type=int, default=800, help="to serve before learning")
    parser.add_argument("--minutes", type=float, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, quickest_spawn() as spawn:
        flags = (*CONFIGURATIONS[args.configuration], "--eagle3-record", f"{folder}/record")
        lineup = Lineup.of(TARGET, str(HEAD), (*flags, "--admin-api-key", KEY))
        with started([lineup.ours], spawn) as [server]:
            wait_until_ready(server)
            prompts = list(map(server.tokenize, read_prompts(args.prompts)))
            traffic = Traffic(server, prompts[:-MEASURED_ROWS])
            traffic.send(args.rows)
            began = traffic.minute
            report = learn(traffic, Path(folder, "heads"), args.minutes)
            swapped = traffic.minute
            if args.configuration == "head-alone":
                traffic.send(ROWS_AFTER)
                plot(traffic.answers, began, swapped)
            heads = {"old": HEAD, "new": report["head"]["path"]}
            measured = compare(server, heads, prompts[-MEASURED_ROWS:])
    learned = {key: report[key] for key in ("result", "traffic", "general")}
    learned |= {"minutes": swapped - began, "data": report["head"]["provenance"]["data"]}
    results = {"prompts": Path(args.prompts).name, "rows": args.rows, "learn": learned, **measured}
    save(f"learning-{args.configuration}", results)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
