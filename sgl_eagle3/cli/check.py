"""Check a head against its target and a launch, without loading any weights."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence

from sgl_eagle3.check.report import Report, render_report, with_findings
from sgl_eagle3.check.verdict import check
from sgl_eagle3.launch.command_line import (
    CONTAINERS,
    flags_start,
    launch_to_check,
    read_command_line,
    vet_unknowns,
)
from sgl_eagle3.launch.gpu_names import architecture_of
from sgl_eagle3.launch.options import VERSIONS, FlagError
from sgl_eagle3.launch.shell import unknowns

_OWN_SWITCHES = ("--json", "--strict", "-h", "--help")
_OWN_VALUED = ("--gpus", "--sglang-version")
_WITH_THEIR_OWN_GPUS = (*CONTAINERS, "srun")
_OF_THE_HUB = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "SGLANG_USE_MODELSCOPE")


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
        report, ignored = _check_line(args.launch, args.gpus, args.sglang_version)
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


def _check_line(
    words: Sequence[str], gpus: tuple[str, ...], version: str | None
) -> tuple[Report, list[str]]:
    """The report, and the flags that do not bear on it. Sets the line's variables for the Hub."""
    line = read_command_line(words)
    for name in _OF_THE_HUB:
        if name in line.environment and not unknowns([line.environment[name]]):
            os.environ[name] = line.environment[name]
    vet_unknowns(line)
    folder = line.environment.get("PWD", "")
    if not os.path.isdir(folder):
        folder = os.curdir
        if any(os.path.exists(word) and not os.path.isabs(word) for word in line.flags):
            line.unread.append("the folder of `cd`, in which relative paths begin,")
    elif not os.path.samefile(folder, os.curdir):
        line.models = [os.path.abspath(m) if os.path.exists(m) else m for m in line.models]
    with contextlib.chdir(folder):
        target, head, launch, found, ignored = launch_to_check(line, gpus, version)
        return with_findings(check(target, head, launch), found, launch), ignored
