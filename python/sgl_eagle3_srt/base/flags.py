"""Our launch flags. ServerArgs has no fields for them, so they travel as an attribute."""

import argparse
import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any, NoReturn

from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.variables import switch
from sgl_eagle3_srt.compat import tier
from sgl_eagle3_srt.compat.hooks import Around

logger = logging.getLogger("sgl_eagle3")

_LARGEST_AMOUNT = 10**9
_SWITCH = ("auto", "on", "off")
# The first choice is the default.
_FLAGS = {
    "on_fault": (
        ("fallback", "error"),
        "What to do when the EAGLE3 head cannot be served: log why and serve without it "
        "(fallback, the default), or exit (error).",
    ),
    "lookup": (
        _SWITCH,
        "Also draft continuations from the request's own text. auto, the default, is on for a CPU.",
    ),
    "governor": (
        _SWITCH,
        "Draft less, or not at all, when that is faster. auto, the default, is on for a CPU.",
    ),
}
# Each with what its value is called, and its default.
_VALUED_FLAGS = {
    "record": (
        "DIR",
        None,
        "Keep recent requests and answers in this folder, or with `memory` on no disk, for "
        "`sgl-eagle3 learn` and `train`. It then holds your users' text.",
    ),
    "record_mib": ("N", 256, "The most that the recording keeps, in MiB (default: 256)."),
    "record_hours": ("N", 24, "How long the recording keeps a request (default: 24)."),
}


def _flag(name: str) -> str:
    return f"--eagle3-{name.replace('_', '-')}"


def _variable(name: str) -> str:
    return f"SGL_EAGLE3_{name.upper()}"


@Around("srt.server_args.ServerArgs.add_cli_args", "parser")
def add_flags(original: Callable[..., Any], parser: argparse.ArgumentParser) -> None:
    original(parser)
    for name, (choices, meaning) in _FLAGS.items():
        parser.add_argument(_flag(name), choices=choices, help=f"{meaning} Also {_variable(name)}.")
    for name, (value, _, meaning) in _VALUED_FLAGS.items():
        parser.add_argument(_flag(name), metavar=value, help=f"{meaning} Also {_variable(name)}.")


@Around("srt.server_args.ServerArgs.from_cli_args", "args")
def keep_flags(original: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    server_args = original(cls, args)
    names = [*_FLAGS, *_VALUED_FLAGS]
    server_args._eagle3_flags = {name: getattr(args, f"eagle3_{name}", None) for name in names}
    return server_args


def from_command_line(server_args: Any) -> bool:
    return hasattr(server_args, "_eagle3_flags")


def given(server_args: Any, name: str) -> str | None:
    return getattr(server_args, "_eagle3_flags", {}).get(name) or os.environ.get(_variable(name))


def amount(server_args: Any, name: str) -> float:
    text = given(server_args, name) or _VALUED_FLAGS[name][1]
    with contextlib.suppress(ValueError):
        if 0 < (value := float(str(text))) < _LARGEST_AMOUNT:
            return value
    cause = f"{_flag(name)}, or {_variable(name)}, is {sanitized(text)}"
    raise UserError(cause, f"give a number above 0 and below {_LARGEST_AMOUNT:,}")


def choice(server_args: Any, name: str) -> str:
    """The flag's, else its variable's, else the default."""
    choices, _ = _FLAGS[name]
    value = given(server_args, name)
    if value and value not in choices:
        if choices is _SWITCH and (is_on := switch(_variable(name))) is not None:
            return "on" if is_on else "off"
        raise UserError(
            f"{_variable(name)} is {sanitized(value)}", f"set it to {' or '.join(choices)}"
        )
    return value or choices[0]


def stop(server_args: Any, error: UserError) -> NoReturn:
    """On a command line, a traceback would bury the reason."""
    if not from_command_line(server_args):
        raise error
    logger.error("sgl-eagle3: %s", error)
    raise SystemExit(1)


@Around("srt.server_args.ServerArgs.check_server_args")
def refuse_unchecked(original: Callable[[Any], None], server_args: Any) -> None:
    """Whoever asks to stop on a fault does not want a head that nobody has checked."""
    is_eagle3 = (server_args.speculative_algorithm or "").upper() == "EAGLE3"
    is_unchecked = is_eagle3 and tier.states.get("launch") is False
    if is_unchecked and choice(server_args, "on_fault") == "error":
        message = "the head cannot be checked on this SGLang, and --eagle3-on-fault is error"
        stop(server_args, UserError(message, "install a version named above, or drop that flag"))
    original(server_args)
