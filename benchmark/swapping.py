"""50 swaps and 50 rollbacks under load: SmolLM2 on one rank, and a miniature of it on two.

Writes results/swapping-VERSION.json, for the installed SGLang. Exits with 1 if a reply changes.
"""

import json
import statistics
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import psutil
from machine import save
from random_head import write_random_head

from sgl_eagle3.bench.contenders import Contender, Lineup, started
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.prompts import builtin_prompts
from sgl_eagle3.servers.connection import AdminClient
from sgl_eagle3.servers.fork_server import quickest_spawn
from sgl_eagle3.servers.server import wait_until_ready
from sgl_eagle3.testing import write_miniatures
from sgl_eagle3.testing.models import prompts as tiny_prompts

KEY = "benchmark"
SWAPS, IN_FLIGHT, NEW_TOKENS = 50, 4, 24


def resident_mib(server):
    leader = psutil.Process(server.process.pid)
    return sum(each.memory_info().rss for each in [leader, *leader.children(recursive=True)]) >> 20


def swap_under_load(server, other, prompts):
    admin, is_over = AdminClient(server.url, KEY), threading.Event()
    expected = [each.token_ids for each in server.complete(prompts, NEW_TOKENS)]

    def keep_asking(prompt, tokens):
        is_same = []
        while not is_over.is_set():
            is_same.append(server.complete([prompt], NEW_TOKENS)[0].token_ids == tokens)
        return is_same

    pauses, memory = [], [resident_mib(server)]
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        clients = pool.map(keep_asking, prompts, expected)
        try:
            for number in range(1, SWAPS + 1):
                for reply in (admin.act("swap", head=str(other)), admin.act("rollback")):
                    pauses.append(1000 * reply["pause_seconds"])
                memory += [resident_mib(server)] * (number % 10 == 0)
        finally:
            is_over.set()
        is_same = [each for client in clients for each in client]
    return {
        "replies": len(is_same),
        "changed_replies": is_same.count(False),
        "pause_ms": {"median": statistics.median(pauses), "longest": max(pauses)},
        "resident_mib_after_each_ten": memory,
    }


def main():
    results = {}
    with tempfile.TemporaryDirectory() as folder, quickest_spawn() as spawn:
        pair = write_miniatures(local_folder(TARGET), HEAD, Path(folder, "tiny"))
        launches = {"SmolLM2, TP 1": (local_folder(TARGET), HEAD, 1), "miniature, TP 2": (*pair, 2)}
        for name, (target, head, ranks) in launches.items():
            flags = ("--tp-size", str(ranks), "--admin-api-key", KEY)
            ours = Lineup.of(str(target), str(head), flags).ours
            other = write_random_head(Path(folder, f"other-{ranks}"), head)
            with started([Contender(name, ours.flags)], spawn) as [server]:
                wait_until_ready(server)
                prompts = tiny_prompts(5, 9, 14, 21)
                if ranks == 1:
                    prompts = list(map(server.tokenize, builtin_prompts()[:IN_FLIGHT]))
                results[name] = swap_under_load(server, other, prompts)
    save(f"swapping-{version('sglang')}", {"launches": results})
    print(json.dumps(results, indent=2))
    return any(each["changed_replies"] for each in results.values())


if __name__ == "__main__":
    raise SystemExit(main())
