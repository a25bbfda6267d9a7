"""Check a head against its target and a launch, without loading any weights."""

import argparse
import json
import sys
from collections.abc import Sequence

from sgl_eagle3.check.command_line import CONTAINERS, flags_start
from sgl_eagle3.check.flag_file import FlagError
from sgl_eagle3.check.flag_table import VERSIONS
from sgl_eagle3.check.gpu_names import architecture_of
from sgl_eagle3.check.launch_line import check_line
from sgl_eagle3.check.summary import render_report

_OWN_SWITCHES = ("--json", "--strict", "-h", "--help")
_OWN_VALUED = ("--gpus", "--sglang-version")
_WITH_THEIR_OWN_GPUS = (*CONTAINERS, "srun")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [options] TARGET HEAD [launch flags]\n"
        "       %(prog)s [options] sglang serve ...\n"
        "       %(prog)s [options] python -m sglang.launch_server ..."
    )
    parser.epilog = (
        "TARGET and HEAD are folders or Hugging Face ids. A launch line may be one quoted string, "
        "and may take its flags from --config FILE.yaml."
    )
    add = parser.add_argument
    add(
        "--gpus",
        type=_gpus,
        default=(),
        metavar="GPU,...",
        help="one for each rank or one for all, as H100, 8xB200, MI300X, 9.0 or gfx942",
    )
    add("--sglang-version", choices=VERSIONS, help="judge for this SGLang (default: either)")
    add("--strict", action="store_true", help="exit with 1 on a warning or anything not checked")
    add("--json", action="store_true", help="print the report as JSON")


def split_arguments(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """Our own options, which may stand anywhere, and the launch."""
    end = flags_start(argv) or 0
    wrapper = next((i for i in range(end) if argv[i] in _WITH_THEIR_OWN_GPUS), end)
    own: list[str] = []
    launch: list[str] = []
    for index, word in enumerate(argv):
        is_value = bool(own) and own[-1] in _OWN_VALUED
        is_own = is_value or word in _OWN_SWITCHES or word.partition("=")[0] in _OWN_VALUED
        (own if is_own and not wrapper <= index < end else launch).append(word)
    return own, [word for word in launch if word != "--"]


def run(args: argparse.Namespace) -> int:
    try:
        report, ignored = check_line(args.launch, args.gpus, args.sglang_version)
    except FlagError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if ignored:
        print("ignored:", *dict.fromkeys(ignored), file=sys.stderr)
    print(json.dumps(report.to_json(), indent=2) if args.json else render_report(report))
    if report.verdict == "unusable":
        return 1
    if args.strict and not report.passes_strictly:
        causes = [f"warning[{each.code}]" for each in report.findings if each.level == "warning"]
        causes += [f"not checked ({each.part})" for each in report.skipped]
        print(f"error: --strict fails on {', '.join(dict.fromkeys(causes))}", file=sys.stderr)
        return 1
    return 0


def _gpus(text: str) -> tuple[str, ...]:
    try:
        return tuple(map(architecture_of, text.split(",")))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
