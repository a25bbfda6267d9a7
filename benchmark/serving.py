"""Times the demo's model on plain SGLang, stock EAGLE3, this plugin and other engines, in turns.

Greedy, 128 new tokens, default launch flags. Each workload writes results/serving-NAME.json.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
from machine import GIB, RESULTS, save
from peers import NGRAMS, Transformers, llama_cpp
from random_head import write_random_head
from rich.console import Console

from sgl_eagle3.bench.comparison import Comparison
from sgl_eagle3.bench.contenders import Lineup, started
from sgl_eagle3.bench.display import print_report
from sgl_eagle3.bench.plot import plot
from sgl_eagle3.bench.report import Report
from sgl_eagle3.bench.rounds import MAX_NEW_TOKENS
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.cli.numbers import positive
from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.servers.server import Server, spawn_sglang, wait_until_ready

EDITING = Path(__file__).with_name("editing.jsonl")
# Every Nth prompt and the passes over them, to keep the whole under an hour on two cores.
WORKLOADS = {
    "random-head": (8, 2),
    "chat": (1, 1),
    "transformers": (20, 1),
    "editing": (2, 2),
    "llama-cpp": (8, 2),
    "load": (2, 1),
}


def peak_gib(server: Server) -> float:
    """An upper bound: each process's own peak, with shared libraries counted in each."""
    leader = psutil.Process(server.process.pid)
    states = (Path(f"/proc/{each.pid}/status") for each in [leader, *leader.children(True)])
    return sum(int(s.read_text().partition("VmHWM:")[2].split()[0]) for s in states) * 1024 / GIB


def run(name: str, servers: list[Server], peers: list, args: argparse.Namespace) -> None:
    path = EDITING if name == "editing" else args.prompts
    every, repeats = WORKLOADS[name][0], args.repeats or WORKLOADS[name][1]
    concurrencies = [4, 16, 32] if name == "load" else [1]
    report = Report(max_new_tokens=MAX_NEW_TOKENS, repeats=repeats, side_by_side=True)
    Comparison(read_prompts(path)[::every], concurrencies, report).measure(servers, peers)
    print_report(report, Console(width=100))
    for state in report.speculation.values():
        # Codes only, since a finding's text may hold a path.
        state["findings"], state["plan"] = [each["code"] for each in state["findings"]], None
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    facts = {
        "versions": {each: version(each) for each in ("sglang", "torch", "transformers")},
        "prompt_file": {"name": path.name, "sha256": digest, "every": every},
        "peak_memory_gib": {server.name: round(peak_gib(server), 2) for server in servers},
    }
    save(f"serving-{name}", facts | dataclasses.asdict(report))
    if name == "load":
        plot(report, RESULTS / "serving-load.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="a file of chat prompts")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=positive, metavar="N", help="passes, in every workload")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="from build_llama_cpp.sh")
    parser.add_argument("--gguf", choices=("f16", "bf16"), default="bf16", help="take the faster")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # for the servers
    target = str(local_folder(TARGET))
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        lineup = Lineup.of(target, str(HEAD))
        useless = dataclasses.replace(
            Lineup.of(target, str(write_random_head(Path(scratch)))).ours, name="random head"
        )
        contenders = [lineup.plain, lineup.stock, lineup.ours]
        contenders += [useless] if "random-head" in args.only else []
        servers = running.enter_context(started(contenders, spawn_sglang))
        wait_until_ready(*servers)
        kinds = NGRAMS if args.llama_cpp else ()
        llamas = [running.enter_context(llama_cpp(n, args.llama_cpp, args.gguf)) for n in kinds]
        for name in args.only:
            if name == "transformers":
                lookup = Transformers("transformers, n-grams", target, prompt_lookup_num_tokens=7)
                run(name, servers[:1], [Transformers("transformers", target), lookup], args)
            elif name == "random-head":
                run(name, [servers[0], servers[3]], [], args)
            elif name in ("chat", "load"):
                run(name, servers[:3], [], args)
            elif name == "editing" or llamas:
                run(name, servers[:3], llamas, args)


if __name__ == "__main__":
    main()
