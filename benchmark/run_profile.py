"""Where the time of whole runs goes, prefills included, on a plain server and on ours.

Writes results/run_profile.json: for each cell and server, the median round's milliseconds by phase.
"""

import argparse
import contextlib
import os
import statistics
from collections import defaultdict
from pathlib import Path

import torch
from machine import save
from serving import ROUNDS, WORKLOADS, conversations_of

from sgl_eagle3.bench.contenders import Lineup, started
from sgl_eagle3.bench.turns import Load, Request, alternate
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.cli.numbers import positive, positives
from sgl_eagle3.servers.fork_server import SGLANG_MODULES, ForkServer
from sgl_eagle3.servers.server import Server, wait_until_ready


def read_clocks(server: Server) -> dict[str, float]:
    clocks = server.info()["internal_states"][0]["clocks"]
    return {name: value * (1 if "batches" in name else 1000) for name, value in clocks.items()}


def profile(servers: list[Server], load: Load) -> dict[str, dict[str, float]]:
    by_name = {server.name: server for server in servers}
    rounds = {name: [defaultdict(float) for _ in range(load.repeats + 1)] for name in by_name}
    for turn in alternate(servers, Load(load.requests, load.concurrency, load.repeats + 1)):
        measured = read_clocks(by_name[turn.engine]) | {"run": 1000 * turn.seconds}
        for name, value in (measured | {"tokens": turn.tokens}).items():
            rounds[turn.engine][turn.repeat][name] += value
    return {
        # The first round's clocks hold the warm-up.
        server: {
            name: round(statistics.median(each[name] for each in timed))
            for name in sorted(set().union(*timed))
        }
        for server, (_, *timed) in rounds.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("prompts", type=Path, help="a file of chat prompts")
    parser.add_argument("code", type=Path, help="a file of functions to complete")
    parser.add_argument("--only", nargs="+", choices=("load", "mix"), default=["load"])
    parser.add_argument("--concurrency", type=positives, default=[1, 4, 16], metavar="N,...")
    parser.add_argument("--repeats", type=positive, default=ROUNDS, metavar="N")
    args, flags = parser.parse_known_args()
    lineup = Lineup.of(str(local_folder(TARGET)), str(HEAD), flags)
    env = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.getenv("PYTHONPATH", "")])
    results = {}
    with (
        contextlib.closing(ForkServer(env, preload=(*SGLANG_MODULES, "clocks"))) as forks,
        started([lineup.plain, lineup.ours], forks.spawn) as servers,
    ):
        wait_until_ready(*servers)
        for name in args.only:
            workload, (conversations, _) = WORKLOADS[name], conversations_of(name, args)
            requests = [Request(servers[0].tokenize(c), workload.new_tokens) for c in conversations]
            for concurrency in args.concurrency:
                load = workload.thinned(Load(requests, concurrency, args.repeats))
                results[cell := f"{name}, {concurrency} in flight"] = profile(servers, load)
                print(cell)
                for phase in results[cell][lineup.ours.name]:
                    columns = (f"{each.get(phase, ''):>8}" for each in results[cell].values())
                    print(f"  {phase:24}", *columns, flush=True)
    save("run_profile", {"cells": results})


if __name__ == "__main__":
    main()
