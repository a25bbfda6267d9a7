"""How long a launch takes and what it holds, beside a plain server. Writes results/launching.json.

Servers start one at a time, in turns. They are forked with SGLang imported, which all need alike.
"""

import contextlib
import statistics
import time

import psutil
import torch
from machine import GIB, save
from serving import ROUNDS

from sgl_eagle3.bench.contenders import Contender, Lineup, started
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.servers.fork_server import ForkServer
from sgl_eagle3.servers.server import Spawn, wait_until_ready


def launch(contender: Contender, spawn: Spawn) -> dict[str, float]:
    start = time.perf_counter()
    with started([contender], spawn) as [server]:
        wait_until_ready(server)
        seconds, leader = time.perf_counter() - start, psutil.Process(server.process.pid)
        own = sum(each.memory_full_info().uss for each in [leader, *leader.children(True)])
    return {"seconds": round(seconds, 1), "private_gib": round(own / GIB, 2)}


def main() -> None:
    lineup = Lineup.of(str(local_folder(TARGET)), str(HEAD))
    runs: dict[str, list[dict[str, float]]] = {lineup.plain.name: [], lineup.ours.name: []}
    with contextlib.closing(ForkServer({"OMP_NUM_THREADS": str(torch.get_num_threads())})) as forks:
        launch(lineup.plain, forks.spawn)  # waits for the imports
        for contender in [lineup.plain, lineup.ours] * ROUNDS:
            runs[contender.name].append(launch(contender, forks.spawn))
    medians = {
        name: {key: statistics.median(run[key] for run in some) for key in some[0]}
        for name, some in runs.items()
    }
    save("launching", {"medians": medians, "rounds": runs})
    print(medians)


if __name__ == "__main__":
    main()
