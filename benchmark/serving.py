"""Times the demo's model on plain SGLang, stock EAGLE3, this plugin and other engines, in turns.

Stock EAGLE3 gets its best shape in each cell. A round is one pass of every engine over the prompts,
and the figure to quote is the median round's. Each workload writes results/serving-NAME.json.
Flags of sglang.launch_server may follow, and reach the servers as they do in `sgl-eagle3 bench`.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import os
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
from machine import GIB, RESULTS, save
from peers import WEIGHTS, llama_cpp
from random_head import write_random_head
from rich.console import Console

from sgl_eagle3.bench.comparison import Comparison
from sgl_eagle3.bench.contenders import Lineup, room_for_servers
from sgl_eagle3.bench.context import builtin_text, check_context_length
from sgl_eagle3.bench.plot import plot
from sgl_eagle3.bench.report import Report, print_report
from sgl_eagle3.bench.schedule import Schedule
from sgl_eagle3.bench.turns import MAX_NEW_TOKENS, Engine, Load, announce
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.bench import shapes
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.cli.numbers import positive, positives
from sgl_eagle3.errors import UserError
from sgl_eagle3.launch.options import redacted
from sgl_eagle3.prompts import Conversation, read_prompts
from sgl_eagle3.servers.client import GREEDY, Sampling
from sgl_eagle3.servers.fork_server import quickest_spawn
from sgl_eagle3.servers.server import Server, Spawn

ROUNDS = 5
FEWEST_PROMPTS = 8
QUOTING = "Complete this function. Answer with the whole function, docstring included.\n\n{}"
BFLOAT16 = ("--dtype=bfloat16",)
PLAIN_LLAMA_CPP = [(weights, "no drafts") for weights in WEIGHTS]


@dataclasses.dataclass(frozen=True)
class Workload:
    prompts: int  # spread evenly over the file
    new_tokens: int = MAX_NEW_TOKENS
    kinds: Sequence[str] = ("chat",)  # of prompt, which take turns
    concurrencies: Sequence[int] = (1,)
    sampling: Sampling = GREEDY
    context_tokens: int = 0
    flags: Sequence[str] = ()
    stock: bool = True
    random_head: bool = False
    gpu_defaults: bool = False  # also this plugin without lookup and the governor
    llama_cpp: Sequence[tuple[str | None, str]] = ()  # its weights, or those of --gguf, and drafts

    def thinned(self, load: Load) -> Load:
        """Low concurrencies are the slowest, and need few prompts to keep their places filled."""
        if len(self.concurrencies) == 1:
            return load
        return load.thinned(max(FEWEST_PROMPTS, 2 * load.concurrency))


WORKLOADS = {
    "chat": Workload(10, gpu_defaults=True),
    "bfloat16": Workload(6, flags=BFLOAT16, llama_cpp=[*PLAIN_LLAMA_CPP, (None, "our head")]),
    "sampled": Workload(8, sampling=Sampling(temperature=0.7, top_p=0.9)),
    "long-context": Workload(2, context_tokens=4000, flags=BFLOAT16),
    "quoting": Workload(5, kinds=("quoting",), flags=BFLOAT16, llama_cpp=[(None, "short n-grams")]),
    "load": Workload(64, 64, concurrencies=(2, 4, 8, 16, 32), random_head=True),
    "mix": Workload(16, kinds=("chat", "quoting"), concurrencies=(4, 8)),
    **{
        f"prefill-{tokens}": Workload(
            2,
            2,
            context_tokens=tokens,
            flags=BFLOAT16,
            stock=False,
            llama_cpp=[(None, "no drafts")],
        )
        for tokens in (512, 2048)
    },
}


class ServingComparison(Comparison):
    """Other engines take turns with the servers, whose memory is read while they are still up."""

    def __init__(self, workload: Workload, peers: Sequence[Engine], *arguments) -> None:
        super().__init__(*arguments)
        self._workload, self._peers = workload, peers
        self.peak_gib: dict[str, float] = {}

    def prepare(self, baseline) -> None:
        super().prepare(baseline)
        self.loads = {cell: self._workload.thinned(load) for cell, load in self.loads.items()}

    def measure(self, servers, peers=(), concurrencies=None) -> None:
        super().measure(servers, self._peers, concurrencies)
        for server in servers:
            self.peak_gib[server.name] = max(peak_gib(server), self.peak_gib.get(server.name, 0))


def peak_gib(server: Server) -> float:
    """An upper bound: each process's own peak, with shared pages counted in each."""
    leader = psutil.Process(server.process.pid)
    states = (Path(f"/proc/{each.pid}/status") for each in [leader, *leader.children(True)])
    kib = sum(int(state.read_text().partition("VmHWM:")[2].split()[0]) for state in states)
    return round(kib * 1024 / GIB, 2)


def schedule_of(workload: Workload, args: argparse.Namespace, scratch: Path) -> Schedule:
    flags = [*args.launch_flags, *workload.flags]
    lineup = Lineup.of(args.target, str(args.head), flags)
    others = [lineup.ours]
    if workload.gpu_defaults:
        off = [*flags, "--eagle3-lookup=off", "--eagle3-governor=off"]
        alone = Lineup.of(args.target, str(args.head), off).ours
        others.append(dataclasses.replace(alone, name="GPU defaults"))
    if workload.random_head:
        useless = Lineup.of(args.target, str(write_random_head(scratch, args.head)), flags).ours
        others.append(dataclasses.replace(useless, name="random head"))
    stock = lineup.stock_candidates(args.stock_shapes) if workload.stock else []
    # Rounds must alternate, so these run side by side whatever the estimate says.
    room = max(room_for_servers(Path(args.target)), 2 + len(others))
    return Schedule(lineup.plain, stock, others, room)


def conversations_of(name: str, args: argparse.Namespace) -> tuple[list[Conversation], list[dict]]:
    """The workload's prompts, and where they are from."""
    workload, by_kind, sources = WORKLOADS[name], [], []
    for kind in workload.kinds:
        path = args.code if kind == "quoting" else args.prompts
        rows = read_prompts(path)
        if kind == "quoting":
            rows = [[row[-1] | {"content": QUOTING.format(row[-1]["content"])}] for row in rows]
        wanted = getattr(args, "limit", None) or workload.prompts
        count = min(max(1, wanted // len(workload.kinds)), len(rows))
        chosen = [len(rows) * number // count for number in range(count)]
        by_kind.append([rows[row] for row in chosen])
        sources.append({"name": path.name, "sha256": digest(path.read_bytes()), "rows": chosen})
    # In the order a, b, b, a, so that every second prompt is still a mix.
    turns = (some[:: (-1) ** at] for at, some in enumerate(zip(*by_kind, strict=False)))
    return [each for some in turns for each in some], sources


def run(name: str, args: argparse.Namespace, spawn: Spawn) -> None:
    workload, (conversations, sources) = WORKLOADS[name], conversations_of(name, args)
    concurrencies = (len(workload.concurrencies) > 1 and args.concurrency) or workload.concurrencies
    report = Report(
        max_new_tokens=args.max_new_tokens or workload.new_tokens,
        repeats=args.repeats,
        side_by_side=True,
        sampling=workload.sampling,
        context_tokens=workload.context_tokens and (args.context_tokens or workload.context_tokens),
    )
    if report.context_tokens:
        needed = report.context_tokens + report.max_new_tokens
        check_context_length(Path(args.target), args.launch_flags, needed)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        schedule = schedule_of(workload, args, Path(scratch))
        announce(f"{name}: {schedule.describe(len(concurrencies))}")
        settings = workload.llama_cpp if args.llama_cpp else ()
        peers = [
            running.enter_context(llama_cpp(args.llama_cpp, weights or args.gguf, drafts))
            for weights, drafts in settings
        ]
        comparison = ServingComparison(workload, peers, conversations, concurrencies, report)
        schedule.run(comparison, spawn)
    print_report(report, Console(width=110))
    for state in report.speculation.values():
        # Codes only, since a finding's text may hold a path.
        state["findings"], state["plan"] = [each["code"] for each in state["findings"]], None
        state["head"]["path"] = None
    facts = {
        "versions": {each: version(each) for each in ("sglang", "torch", "transformers")},
        "prompt_files": sources,
        "context_sha256": digest(builtin_text().encode()) if report.context_tokens else None,
        "launch_flags": redacted([*args.launch_flags, *workload.flags]),
        "peak_memory_gib": comparison.peak_gib,
    }
    save(f"serving-{name}{args.suffix}", facts | dataclasses.asdict(report))
    if name == "load":
        plot(report, RESULTS / f"serving-load{args.suffix}.png")


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("prompts", type=Path, help="a file of chat prompts")
    add("code", type=Path, help="a file of functions to complete, for the quoting workload")
    add("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--limit", type=positive, metavar="N", help="prompts in every workload")
    add("--repeats", type=positive, default=ROUNDS, metavar="N", help=f"rounds (default: {ROUNDS})")
    add("--max-new-tokens", type=positive, metavar="N")
    add("--concurrency", type=positives, metavar="N,...", help="of the load and the mix")
    add("--context-tokens", type=positive, metavar="N", help="of the long-context workload")
    add("--stock-shapes", type=shapes, metavar="SHAPE,...", help="as in bench; one needs no trial")
    add("--tag", help="write serving-NAME-TAG.json, to keep a variant apart")
    add("--target", default=TARGET, help="another model than the demo's")
    add("--head", type=Path, default=HEAD, metavar="FOLDER", help="its head")
    add("--llama-cpp", type=Path, metavar="FOLDER", help="from build_llama_cpp.sh")
    add("--gguf", choices=("f16", "bf16"), default="bf16", help="the faster on this processor")
    args, args.launch_flags = parser.parse_known_args()
    args.suffix = f"-{args.tag}" if args.tag else ""
    return args


def main() -> None:
    args = parse_arguments()
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # for the servers
    args.target = str(local_folder(args.target))
    with quickest_spawn() as spawn:
        for name in args.only:
            run(name, args, spawn)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
