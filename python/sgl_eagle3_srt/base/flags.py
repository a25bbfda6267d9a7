"""Our launch flags. ServerArgs has no fields for them, so they travel as an attribute."""

import argparse
import logging
import os
from collections.abc import Callable
from typing import Any, NoReturn

from sgl_eagle3.errors import UserError, shown
from sgl_eagle3.variables import switch
from sgl_eagle3_srt.compat import tier

logger = logging.getLogger("sgl_eagle3")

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


def _variable(name: str) -> str:
    return f"SGL_EAGLE3_{name.upper()}"


def add_flags(original: Callable[..., Any], parser: argparse.ArgumentParser) -> None:
    original(parser)
    for name, (choices, meaning) in _FLAGS.items():
        flag = f"--eagle3-{name.replace('_', '-')}"
        parser.add_argument(flag, choices=choices, help=f"{meaning} Also {_variable(name)}.")


def keep_flags(original: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    server_args = original(cls, args)
    server_args._eagle3_flags = {name: getattr(args, f"eagle3_{name}", None) for name in _FLAGS}
    return server_args


def from_command_line(server_args: Any) -> bool:
    return hasattr(server_args, "_eagle3_flags")


def choice(server_args: Any, name: str) -> str:
    """The flag's, else its variable's, else the default."""
    choices, _ = _FLAGS[name]
    given = getattr(server_args, "_eagle3_flags", {}).get(name) or os.environ.get(_variable(name))
    if given and given not in choices:
        if choices is _SWITCH and (is_on := switch(_variable(name))) is not None:
            return "on" if is_on else "off"
        raise UserError(f"{_variable(name)} is {shown(given)}", f"set it to {' or '.join(choices)}")
    return given or choices[0]


def stop(server_args: Any, error: UserError) -> NoReturn:
    """On a command line, a traceback would bury the reason."""
    if not from_command_line(server_args):
        raise error
    logger.error("sgl-eagle3: %s", error)
    raise SystemExit(1)


def refuse_unchecked(original: Callable[[Any], None], server_args: Any) -> None:
    """Whoever asks to stop on a fault does not want a head that nobody has checked."""
    is_eagle3 = (server_args.speculative_algorithm or "").upper() == "EAGLE3"
    is_unchecked = is_eagle3 and tier.states.get("launch") is False
    if is_unchecked and choice(server_args, "on_fault") == "error":
        message = "the head cannot be checked on this SGLang, and --eagle3-on-fault is error"
        stop(server_args, UserError(message, "install a version named above, or drop that flag"))
    original(server_args)
