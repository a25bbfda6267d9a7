"""Measure speed and acceptance beside plain decoding and stock EAGLE3."""

import argparse
import contextlib
import json
import sys
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from sgl_eagle3.cli.numbers import amount, positive, positive_amount, positives, share
from sgl_eagle3.errors import UserError
from sgl_eagle3.launch.options import redacted

if TYPE_CHECKING:
    from sgl_eagle3.bench.comparison import Comparison
    from sgl_eagle3.bench.contenders import Shape
    from sgl_eagle3.prompts import Conversation

TAKES_LAUNCH_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="?", metavar="TARGET", help="the model: a folder or Hugging Face id")
    add("head", nargs="?", metavar="HEAD", help="its EAGLE3 head: a folder or Hugging Face id")
    add("--against", metavar="OTHER_HEAD", help="compare HEAD with this head, on the same prompts")
    add("--url", type=_url, nargs="+", help="measure running servers instead, the baseline first")
    add(
        "--prompts",
        metavar="FILE",
        help="a file, a recording or a Hub dataset (default: a built-in set)",
    )
    add("--limit", type=positive, metavar="N", help="use the first N prompts only")
    add(
        "--concurrency",
        type=positives,
        default=[1],
        metavar="N,...",
        help="requests in flight; one measurement for each (default: 1)",
    )
    add("--max-new-tokens", type=positive, metavar="N", help="(default: a log's, or 128)")
    add("--temperature", type=amount, metavar="T", help="(default: a log's, or 0 for greedy)")
    add("--top-p", type=share, metavar="P", help="with --temperature")
    add("--top-k", type=positive, metavar="K", help="with --temperature")
    add("--context-tokens", type=positive, metavar="N", help="earlier context before each prompt")
    add("--context-file", type=Path, metavar="FILE", help="its text (default: built-in prose)")
    add("--repeats", type=positive, default=1, metavar="N", help="passes over the prompts")
    stock = parser.add_mutually_exclusive_group().add_argument
    stock("--no-stock", action="store_true", help="leave stock EAGLE3 out")
    stock(
        "--stock-shapes",
        type=shapes,
        metavar="SHAPE,...",
        help="stock EAGLE3 gets the fastest of these, each STEPS/TOPK/TOKENS or adaptive "
        "(default: three chains, our tree and adaptive)",
    )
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
    from sgl_eagle3.bench.context import read_context
    from sgl_eagle3.bench.report import Report, print_report
    from sgl_eagle3.bench.turns import MAX_NEW_TOKENS
    from sgl_eagle3.servers.client import Sampling

    _check_usage(args)
    if args.plot:
        from sgl_eagle3.bench.plot import plot  # now, in case its extra is missing

    conversations = _conversations(args)
    context = read_context(args.context_file) if args.context_file else None
    report = Report(
        max_new_tokens=args.max_new_tokens or MAX_NEW_TOKENS,
        repeats=args.repeats,
        side_by_side=True,
        sampling=Sampling(args.temperature or 0, args.top_p or 1, args.top_k or -1),
        context_tokens=args.context_tokens or 0,
    )
    names = ("max_new_tokens", "temperature", "top_p", "top_k")
    chosen = {name: value for name in names if (value := getattr(args, name)) is not None}
    comparison = Comparison(conversations, args.concurrency, report, context, chosen)
    (_measure_running if args.url else _launch_and_measure)(comparison, args)
    if args.json:
        flags = redacted(args.launch_flags)
        given = {
            "target": args.target,
            "head": args.head,
            "against": args.against,
            "launch_flags": flags,
        }
        print(json.dumps(asdict(report) | given, indent=2))
    else:
        print_report(report, Console())
    if args.plot:
        plot(report, args.plot)
    judged = report.headline(report.results[-1].server)
    slow = [figures for figures in judged if figures.speedup < (args.min_speedup or 0)]
    for figures in slow:
        speed = f"{figures.speedup:.3f}x ({figures.tokens_per_second:.1f} tokens/s)"
        found = f"{speed} at concurrency {figures.concurrency}"
        print(f"error: {found} is below --min-speedup {args.min_speedup:g}", file=sys.stderr)
    return int(bool(slow))


def _conversations(args: argparse.Namespace) -> list["Conversation"]:
    """One for each request. A passage of context stands in for earlier turns."""
    from sgl_eagle3.bench.replay import each_turn
    from sgl_eagle3.prompts import builtin_prompts, read_prompts
    from sgl_eagle3.prompts.logged import to_request
    from sgl_eagle3.prompts.recorded import of_target, tokens_of

    if args.prompts is None:
        return builtin_prompts()[: args.limit]
    chats = read_prompts(args.prompts, not args.context_tokens, to_request)
    if any(map(tokens_of, chats)):
        chats = of_target(chats, *_target_sizes(args))
    return list(islice(each_turn(chats), args.limit))


def _target_sizes(args: argparse.Namespace) -> tuple[int, int, int]:
    """Its layers, width and vocabulary. A token beyond that can stop a server."""
    from sgl_eagle3.bench.contenders import speculation
    from sgl_eagle3.checkpoint.source import Folder
    from sgl_eagle3.checkpoint.target import read_target
    from sgl_eagle3.servers.client import Client
    from sgl_eagle3.servers.connection import key_from_environment
    from sgl_eagle3.servers.flags import local_target

    if not args.url:
        target = read_target(Folder(local_target(args.target, args.launch_flags)))
        return target.layers, target.hidden_size, target.vocab_size
    for url in args.url:
        with contextlib.closing(Client(url, url, key_from_environment())) as server:
            if plan := (speculation(server) or {}).get("plan"):
                return plan["target_layers"], plan["target_hidden_size"], plan["vocab_size"]
    raise UserError(
        "no server says which target it has, so the tokens in --prompts cannot be checked",
        "add a server that drafts with this plugin, or give the prompts as text",
    )


def _measure_running(comparison: "Comparison", args: argparse.Namespace) -> None:
    from sgl_eagle3.servers.client import Client
    from sgl_eagle3.servers.connection import key_from_environment

    key = key_from_environment()
    with contextlib.ExitStack() as opened:
        clients = (Client(url.partition("://")[2], url, key) for url in args.url)
        comparison.measure([opened.enter_context(contextlib.closing(each)) for each in clients])


def _launch_and_measure(comparison: "Comparison", args: argparse.Namespace) -> None:
    from sgl_eagle3.bench.contenders import OTHER, Lineup, room_for_servers
    from sgl_eagle3.bench.context import check_context_length
    from sgl_eagle3.bench.schedule import Schedule
    from sgl_eagle3.bench.search import search
    from sgl_eagle3.bench.turns import announce
    from sgl_eagle3.checkpoint import local_folder
    from sgl_eagle3.launch.flags import parse_launch_flags
    from sgl_eagle3.servers.flags import local_head, local_target
    from sgl_eagle3.servers.fork_server import quickest_spawn

    # Downloaded once here, so that a wrong name fails now and not minutes into the launches.
    flags = args.launch_flags
    target = local_target(args.target, flags)
    lineup = Lineup.of(str(target), str(local_head(args.head, flags)), flags)
    heads = [lineup.ours]
    if args.against:  # a revision in the flags is HEAD's
        other = local_folder(args.against, None, parse_launch_flags(flags).download_dir)
        heads.insert(0, replace(Lineup.of(str(target), str(other), flags).ours, name=OTHER))
    if args.context_tokens:
        check_context_length(target, flags, args.context_tokens + comparison.report.max_new_tokens)
    if args.search and lineup.tree is None:
        raise UserError(
            "--search needs a tree to start from, and the check gives none for this launch",
            "see `sgl-eagle3 check TARGET HEAD`, and leave out --speculative-adaptive",
        )
    has_stock = args.stock_shapes or not (args.no_stock or args.against)
    stock = lineup.stock_candidates(args.stock_shapes) if has_stock else []
    schedule = Schedule(lineup.plain, stock, heads, room_for_servers(target))
    announce(schedule.describe(len(set(args.concurrency)), args.search or 0))
    with quickest_spawn() as spawn:
        schedule.run(comparison, spawn)
        if args.search:
            search(comparison, lineup, args.search, spawn)


def _check_usage(args: argparse.Namespace) -> None:
    if not args.url and not args.head:
        args.wrong_usage("give TARGET and HEAD, or --url")
    if args.url and (args.target or args.launch_flags or args.search):
        args.wrong_usage("--url launches nothing: leave out the models, launch flags and --search")
    if args.url and len(set(args.url)) < max(len(args.url), 2 if args.min_speedup else 1):
        args.wrong_usage("a speedup needs different servers: give --url the baseline first")
    if args.url and (args.against or args.stock_shapes):
        args.wrong_usage("--url launches nothing: leave out --against and --stock-shapes")
    if (args.top_p or args.top_k) and not args.temperature:
        args.wrong_usage("--top-p and --top-k do nothing to greedy answers: add --temperature")
    if args.context_file and not args.context_tokens:
        args.wrong_usage("--context-file needs --context-tokens, to say how much of it to use")


def shapes(text: str) -> list["Shape"]:
    from sgl_eagle3.bench.contenders import parse_shape

    try:
        return list(dict.fromkeys(parse_shape(each.strip()) for each in text.split(",")))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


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
