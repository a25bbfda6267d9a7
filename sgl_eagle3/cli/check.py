"""Check a head against its target and a launch, without loading any weights."""

import argparse
import json
import sys

TAKES_LAUNCH_FLAGS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="TARGET", help="the model: a folder or Hugging Face id")
    parser.add_argument("head", metavar="HEAD", help="the head: a folder or Hugging Face id")
    parser.add_argument(
        "--gpus",
        type=_gpus,
        default=(),
        metavar="9.0,10.0",
        help="compute capability (or gfx942) of each rank, or one for all",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    from sgl_eagle3.check import check
    from sgl_eagle3.check.flags import FlagError, ignored_flags, parse_launch_flags
    from sgl_eagle3.check.summary import render_report
    from sgl_eagle3.errors import shown

    try:
        launch = parse_launch_flags(args.launch_flags, args.gpus)
    except FlagError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if ignored := ignored_flags(args.launch_flags):
        print("ignored:", *map(shown, ignored), file=sys.stderr)
    report = check(args.target, args.head, launch)
    print(json.dumps(report.to_json(), indent=2) if args.json else render_report(report))
    return int(report.verdict == "unusable")


def _gpus(text: str) -> tuple[str, ...]:
    from sgl_eagle3.check.backend_table import Device

    gpus = tuple(gpu.strip().lower() for gpu in text.split(","))
    try:
        for gpu in gpus:
            Device.parse(gpu)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return gpus
