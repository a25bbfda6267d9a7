"""Serve a small chat model with the bundled head, and see the drafts and the speedup."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from sgl_eagle3.errors import printable

if TYPE_CHECKING:
    from sgl_eagle3.servers.client import Client

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAD = Path(__file__).resolve().parent.parent / "heads" / "smollm2-135m-instruct"

_MEASURED_PROMPTS = 6
# Both share one device, and answer one request at a time.
_SMALL_SERVERS = ("--max-total-tokens", "8192", "--cuda-graph-bs-decode", "1")
_DRAFTED_STYLE = "bold green"
_BRACKETS = "«{}»"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", help="the question to answer on screen")
    parser.add_argument(
        "--print-head", action="store_true", help="print the bundled head's folder and exit"
    )


def run(args: argparse.Namespace) -> int:
    if args.print_head:
        print(HEAD)
        return 0

    from sgl_eagle3.bench.comparison import Comparison
    from sgl_eagle3.bench.contenders import Lineup, started
    from sgl_eagle3.bench.report import Report, print_report
    from sgl_eagle3.bench.turns import MAX_NEW_TOKENS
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


def show_answer(server: "Client", question: str, max_new_tokens: int, console: Console) -> None:
    """As it arrives, with the accepted draft tokens marked."""

    def write(text: str | Text) -> None:
        console.print(_inert(text) if isinstance(text, str) else text, end="", soft_wrap=True)

    def drafted(text: str) -> Text:
        # A pipe or a log has no colour, and must still show what was drafted.
        if text and (console.color_system is None or console.no_color):
            text = _BRACKETS.format(text)
        return _inert(text, _DRAFTED_STYLE)

    write(Text.assemble("\n", drafted("Marked text"), " was drafted and accepted.\n"))
    write(f"\n> {question}\n\n")
    prompt = server.tokenize([{"role": "user", "content": question}])
    shown, updates = "", 0
    for answer in server.stream(prompt, max_new_tokens):
        # Each step adds the drafts that the target accepted, then one token of the target's own.
        with_drafts, whole = server.detokenize([answer.token_ids[:-1], answer.token_ids])
        whole = whole.rstrip("\ufffd")  # a character that the next token completes
        drafts = os.path.commonprefix([with_drafts, whole])[len(shown) :]
        write(drafted(drafts))
        write(whole[len(shown) + len(drafts) :])
        shown, updates = whole, updates + 1
    if updates:
        steps = answer.verify_steps + 1  # prefill gives the first token
        write(f"\n\n{len(answer.token_ids)} tokens in {steps} passes of the target.\n")
        if updates < steps:
            write(
                f"Up to {steps - updates} marked tokens are the target's: steps arrived merged.\n"
            )


def _inert(text: str, style: str = "") -> Text:
    return Text(printable(text.expandtabs(4)), style)
