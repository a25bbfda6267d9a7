"""Measure speed and accept length beside plain decoding."""

import argparse
import dataclasses
import json

from sgl_eagle3.cli.numbers import positive, positives

TAKES_LAUNCH_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="the model: a folder or Hugging Face id")
    parser.add_argument("head", metavar="HEAD", help="its EAGLE3 head: a folder or Hugging Face id")
    parser.add_argument(
        "--prompts", metavar="FILE", help="a file or a Hub dataset (default: a built-in set)"
    )
    parser.add_argument("--limit", type=positive, metavar="N", help="use the first N prompts only")
    parser.add_argument(
        "--concurrency",
        type=positives,
        default=[1],
        metavar="N,...",
        help="requests in flight; one measurement for each (default: 1)",
    )
    parser.add_argument(
        "--max-new-tokens",
        type=positive,
        default=128,
        metavar="N",
        help="longest answer (default: %(default)s)",
    )
    parser.add_argument(
        "--repeats",
        type=positive,
        default=1,
        metavar="N",
        help="passes over the prompts (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    from rich.console import Console

    from sgl_eagle3.bench.display import print_report, wait_visibly
    from sgl_eagle3.bench.flags import revisions
    from sgl_eagle3.bench.pair import start_pair
    from sgl_eagle3.bench.report import compare
    from sgl_eagle3.checkpoint import local_folder
    from sgl_eagle3.prompts import builtin_prompts, read_prompts

    conversations = builtin_prompts() if args.prompts is None else read_prompts(args.prompts)
    # Downloaded once here, so that a wrong name fails now and not minutes into two launches.
    target, head = map(local_folder, (args.target, args.head), revisions(args.launch_flags))
    with start_pair(str(target), str(head), args.launch_flags) as pair:
        wait_visibly(pair)
        report = compare(
            pair,
            conversations[: args.limit],
            max_new_tokens=args.max_new_tokens,
            concurrencies=args.concurrency,
            repeats=args.repeats,
        )
    if args.json:
        given = {"target": args.target, "head": args.head, "launch_flags": args.launch_flags}
        print(json.dumps(dataclasses.asdict(report) | given, indent=2))
    else:
        print_report(report, Console())
    return 0
