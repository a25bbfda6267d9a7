"""Parses the command line, runs one command and turns its failure into a message."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any, NoReturn

from sgl_eagle3 import __version__
from sgl_eagle3.errors import UserError, printable
from sgl_eagle3.findings import Refusal
from sgl_eagle3.launch.options import is_flag, options_of, without_secrets

_MODULES = ("demo", "check", "convert", "probe", "train", "init", "bench")
COMMANDS = {name: f"{name}:" for name in _MODULES}
COMMANDS |= {"status": "remote:Status", "swap": "remote:Swap", "learn": "learn:Learn"}
_EXTRA_WITH_MODULE = {"sglang": "serve", "matplotlib": "plot"} | dict.fromkeys(
    ("jinja2", "psutil", "pyarrow", "torch", "transformers"), "train"
)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # as Python does for stderr
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else list(argv))
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except UserError as error:
        return _fail(error)
    except Refusal as refusal:
        print(refusal, file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_WITH_MODULE:
            raise
        install = f"pip install 'sgl-eagle3[{_EXTRA_WITH_MODULE[error.name]}]'"
        return _fail(UserError(f"this command needs {error.name}, which is missing", install))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Python's flush at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    # Only the overview needs every command's module.
    parser = _parser(argv[:1] if argv and argv[0] in COMMANDS else list(COMMANDS), argv)
    if argv[:1] == ["check"]:  # a pasted line is more than argparse can take apart
        own, launch = _command("check").split_arguments(argv[1:])
        return parser.parse_args(["check", *own], argparse.Namespace(launch=launch))
    args, unknown = parser.parse_known_args(argv)
    if unknown and not is_flag(unknown[0]):
        before_it = [o.label for o in options_of(argv) if o.name and unknown[0] in o.values[1:]]
        place = f" after {before_it[-1]}" if before_it else ""
        parser.error(f"a word too many{place}; a list of numbers takes commas, as in 1,2,3")
    if unknown and not args.takes_launch_flags:
        names = (option.label for option in options_of(unknown))
        parser.error(f"unrecognized arguments: {', '.join(names)}")
    if unknown:
        # Launch flags follow the positionals. Otherwise `--tp 2 A B` would make "2" the target.
        before, _ = parser.parse_known_args(argv[: argv.index(unknown[0], 1)])
        if getattr(before, "head", None) != getattr(args, "head", None):
            parser.error("launch flags go after TARGET and HEAD")
    args.launch_flags = unknown
    return args


def _parser(names: Sequence[str], argv: Sequence[str]) -> argparse.ArgumentParser:
    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            keys = (option for option in options_of(argv) if option.is_secret)
            super().error(printable(without_secrets(message, keys)))

    parser = Parser(
        prog="sgl-eagle3",
        description="Safe, fast EAGLE3 speculative decoding for SGLang.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        command = _command(name)
        summary = (command.__doc__ or "").partition("\n")[0]
        takes_launch_flags = getattr(command, "TAKES_LAUNCH_FLAGS", False)
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if takes_launch_flags:
            own.epilog = "Flags of sglang.launch_server may follow the positional arguments."
        command.add_arguments(own)
        own.set_defaults(run=command.run, takes_launch_flags=takes_launch_flags)
    return parser


def _command(name: str) -> Any:
    return resolve_name(f"sgl_eagle3.cli.{COMMANDS[name]}")


def _fail(error: UserError) -> int:
    print(f"error: {error}", file=sys.stderr)
    return 1
