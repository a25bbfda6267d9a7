"""Serve a small chat model with the bundled head, and see the drafts and the speedup."""

import argparse
from pathlib import Path

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD = Path(__file__).resolve().parent.parent / "heads" / "smollm2-135m-instruct"

_MEASURED_PROMPTS = 6
# Both share one device, and answer one request at a time.
_SMALL_SERVERS = ("--max-total-tokens", "8192", "--cuda-graph-bs-decode", "1")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", help="the question to answer on screen")
    parser.add_argument(
        "--print-head", action="store_true", help="print the bundled head's folder and exit"
    )


def run(args: argparse.Namespace) -> int:
    if args.print_head:
        print(HEAD)
        return 0

    from rich.console import Console

    from sgl_eagle3.bench.comparison import Comparison
    from sgl_eagle3.bench.contenders import Lineup, started
    from sgl_eagle3.bench.display import print_report
    from sgl_eagle3.bench.report import Report
    from sgl_eagle3.bench.rounds import MAX_NEW_TOKENS
    from sgl_eagle3.bench.streaming import show_answer
    from sgl_eagle3.checkpoint import local_folder
    from sgl_eagle3.prompts import builtin_prompts
    from sgl_eagle3.servers.fork_server import quickest_spawn

    console = Console()
    conversations = builtin_prompts()[:_MEASURED_PROMPTS]
    question = args.prompt or conversations[0][-1]["content"]
    console.print(f"Loading SGLang and {TARGET}.")
    lineup = Lineup.of(str(local_folder(TARGET)), str(HEAD), _SMALL_SERVERS)
    pair = [lineup.plain, lineup.ours]
    report = Report(max_new_tokens=MAX_NEW_TOKENS, repeats=1, side_by_side=True)
    comparison = Comparison(conversations, [1], report)
    with quickest_spawn() as spawn, started(pair, spawn) as servers:
        plain, ours = comparison.ready(pair, servers)
        show_answer(ours, question, MAX_NEW_TOKENS, console)
        comparison.measure([plain, ours])
    print_report(report, console)
    return 0
