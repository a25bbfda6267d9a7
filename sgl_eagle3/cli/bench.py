"""Measure speed and acceptance beside plain decoding and stock EAGLE3."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from sgl_eagle3.check.options import redacted
from sgl_eagle3.cli.numbers import positive, positive_amount, positives
from sgl_eagle3.errors import UserError

if TYPE_CHECKING:
    from sgl_eagle3.bench.comparison import Comparison

TAKES_LAUNCH_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="?", metavar="TARGET", help="the model: a folder or Hugging Face id")
    add("head", nargs="?", metavar="HEAD", help="its EAGLE3 head: a folder or Hugging Face id")
    add("--url", type=_url, nargs="+", help="measure running servers instead, the baseline first")
    add("--prompts", metavar="FILE", help="a file or a Hub dataset (default: a built-in set)")
    add("--limit", type=positive, metavar="N", help="use the first N prompts only")
    add(
        "--concurrency",
        type=positives,
        default=[1],
        metavar="N,...",
        help="requests in flight; one measurement for each (default: 1)",
    )
    add("--max-new-tokens", type=positive, default=128, metavar="N", help="(default: 128)")
    add("--repeats", type=positive, default=1, metavar="N", help="passes over the prompts")
    add("--no-stock", action="store_true", help="leave stock EAGLE3 out")
    add(
        "--search",
        type=positive,
        nargs="?",
        const=8,
        metavar="N",
        help="try up to N more trees (default: 8), and print the flags of the fastest",
    )
    add("--min-speedup", type=positive_amount, metavar="X", help="exit with 1 below this speedup")
    add("--plot", type=_picture, metavar="FILE", help="draw the figures: .png, .svg or .pdf")
    add("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(wrong_usage=parser.error)


def run(args: argparse.Namespace) -> int:
    from rich.console import Console

    from sgl_eagle3.bench.comparison import Comparison
    from sgl_eagle3.bench.display import print_report
    from sgl_eagle3.bench.report import Report
    from sgl_eagle3.prompts import builtin_prompts, read_prompts

    _check_usage(args)
    if args.plot:
        from sgl_eagle3.bench.plot import plot  # now, in case its extra is missing

    conversations = builtin_prompts() if args.prompts is None else read_prompts(args.prompts)
    report = Report(max_new_tokens=args.max_new_tokens, repeats=args.repeats, side_by_side=True)
    comparison = Comparison(conversations[: args.limit], args.concurrency, report)
    (_measure_running if args.url else _launch_and_measure)(comparison, args)
    if args.json:
        flags = redacted(args.launch_flags)
        given = {"target": args.target, "head": args.head, "launch_flags": flags}
        print(json.dumps(dataclasses.asdict(report) | given, indent=2))
    else:
        print_report(report, Console())
    if args.plot:
        plot(report, args.plot)
    judged = report.headline(report.results[-1].server)
    slow = [figures for figures in judged if figures.speedup < (args.min_speedup or 0)]
    for figures in slow:
        found = f"{figures.speedup:.3f}x at concurrency {figures.concurrency}"
        print(f"error: {found} is below --min-speedup {args.min_speedup:g}", file=sys.stderr)
    return int(bool(slow))


def _measure_running(comparison: "Comparison", args: argparse.Namespace) -> None:
    from sgl_eagle3.servers.client import Client

    key = os.environ.get("SGL_EAGLE3_API_KEY")
    with contextlib.ExitStack() as opened:
        clients = (Client(url.partition("://")[2], url, key) for url in args.url)
        comparison.measure([opened.enter_context(contextlib.closing(each)) for each in clients])


def _launch_and_measure(comparison: "Comparison", args: argparse.Namespace) -> None:
    from sgl_eagle3.bench.contenders import Lineup
    from sgl_eagle3.bench.memory import fit_side_by_side
    from sgl_eagle3.bench.search import search
    from sgl_eagle3.servers.flags import local_head, local_target
    from sgl_eagle3.servers.fork_server import quickest_spawn

    # Downloaded once here, so that a wrong name fails now and not minutes into the launches.
    target = local_target(args.target, args.launch_flags)
    head = local_head(args.head, args.launch_flags)
    lineup = Lineup.of(str(target), str(head), args.launch_flags)
    contenders = [lineup.plain, *([] if args.no_stock else [lineup.stock]), lineup.ours]
    comparison.report.side_by_side = fit_side_by_side(len(contenders), target)
    if args.search and lineup.tree is None:
        raise UserError(
            "--search needs a tree to start from, and the check gives none for this launch",
            "see `sgl-eagle3 check TARGET HEAD`, and leave out --speculative-adaptive",
        )
    with quickest_spawn() as spawn:
        comparison.launch(contenders, spawn)
        if args.search:
            search(comparison, lineup, args.search, spawn)


def _check_usage(args: argparse.Namespace) -> None:
    if not args.url and not args.head:
        args.wrong_usage("give TARGET and HEAD, or --url")
    if args.url and (args.target or args.launch_flags or args.search):
        args.wrong_usage("--url launches nothing: leave out the models, launch flags and --search")
    if args.url and len(set(args.url)) < max(len(args.url), 2 if args.min_speedup else 1):
        args.wrong_usage("a speedup needs different servers: give --url the baseline first")


def _url(text: str) -> str:
    with contextlib.suppress(ValueError):  # from a malformed host or port
        parts = urlsplit(text)
        has_address = parts.hostname and parts.port != 0 and "@" not in parts.netloc
        if parts.scheme in ("http", "https") and has_address and text.isprintable():
            return text.rstrip("/").removesuffix("/v1")
    raise argparse.ArgumentTypeError("expected http://HOST:PORT, with no password in it")


def _picture(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(
            f"expected a .png, .svg or .pdf in a folder that exists, found {text!r}"
        )
    return path
