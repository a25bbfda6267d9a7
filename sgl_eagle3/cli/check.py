"""Check a head against its target and a launch, without loading any weights."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from sgl_eagle3.check import Report, check
from sgl_eagle3.check.command_line import CommandLine, flags_start, read_command_line
from sgl_eagle3.check.flag_file import FlagError
from sgl_eagle3.check.flag_table import VERSIONS
from sgl_eagle3.check.flags import HEAD, TARGET, Reading, read_flags
from sgl_eagle3.check.gate import with_findings
from sgl_eagle3.check.gpu_names import architecture_of
from sgl_eagle3.check.launch import TREE_WINDOW
from sgl_eagle3.check.summary import render_report
from sgl_eagle3.variables import is_off

_OWN_SWITCHES = ("--json", "--strict", "-h", "--help")
_OWN_VALUED = ("--gpus", "--sglang-version")
_WITH_THEIR_OWN_GPUS = ("docker", "nerdctl", "podman", "srun")
_HONOURED = ("SGL_EAGLE3", TREE_WINDOW, "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")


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
    parser.set_defaults(wrong_usage=parser.error)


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
        line = read_command_line(args.launch)
        reading = read_flags(line.flags, [args.sglang_version] if args.sglang_version else VERSIONS)
    except FlagError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    for name, value in line.variables.items():
        if name in _HONOURED and not value.startswith(("$", "<")):  # unset, or a placeholder
            os.environ[name] = value
    report = _judge(line, reading, args)
    if reading.ignored:
        print("ignored:", *dict.fromkeys(reading.ignored), file=sys.stderr)
    print(json.dumps(report.to_json(), indent=2) if args.json else render_report(report))
    if report.verdict == "unusable":
        return 1
    if args.strict and not report.passes_strictly:
        causes = [f"warning[{each.code}]" for each in report.findings if each.level == "warning"]
        causes += [f"not checked ({each.part})" for each in report.skipped]
        print(f"error: --strict fails on {', '.join(dict.fromkeys(causes))}", file=sys.stderr)
        return 1
    return 0


def _judge(line: CommandLine, reading: Reading, args: argparse.Namespace) -> Report:
    values, found = reading.values, reading.findings
    target, head = [*line.models, *[values.get(TARGET), values.get(HEAD)][len(line.models) :]]
    algorithm = values.get("speculative_algorithm")
    if not target or not (head or algorithm or line.is_whole):
        args.wrong_usage("give TARGET and HEAD first, or a launch line that names both models")
    launch = {"gpus": args.gpus}
    if args.sglang_version:
        launch["sglang_version"] = tuple(map(int, args.sglang_version.split(".")))
    if not algorithm and not head:
        launch["speculative_algorithm"] = "NONE"
    elif not algorithm and line.is_whole:
        found.warning(
            "no-algorithm",
            "this line names no algorithm, so SGLang would serve it without the head",
            "the rest of this report is for EAGLE3",
            remedy="add --speculative-algorithm EAGLE3",
        )
    if "SGL_EAGLE3" in line.variables and is_off("SGL_EAGLE3"):
        found.warning(
            "plugin-off",
            "this line turns the plugin off, so the server would make no repairs",
            remedy="leave out SGL_EAGLE3",
        )
    described = reading.launch(**launch)
    return with_findings(check(target, head, described), found, described)


def _gpus(text: str) -> tuple[str, ...]:
    try:
        return tuple(map(architecture_of, text.split(",")))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
