"""Our launch flag. ServerArgs has no field for it, so it travels as an attribute."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from sgl_eagle3.errors import UserError, shown

_ON_FAULT = ("fallback", "error")
_VARIABLE = "SGL_EAGLE3_ON_FAULT"


def add_flags(original: Callable[..., Any], parser: argparse.ArgumentParser) -> None:
    original(parser)
    parser.add_argument(
        "--eagle3-on-fault",
        choices=_ON_FAULT,
        help="What to do when the EAGLE3 head cannot be served: log why and serve without it "
        f"(fallback, the default), or exit (error). Also {_VARIABLE}.",
    )


def keep_flags(original: Callable[..., Any], cls: type, args: argparse.Namespace) -> Any:
    server_args = original(cls, args)
    server_args._eagle3_on_fault = getattr(args, "eagle3_on_fault", None)
    return server_args


def from_command_line(server_args: Any) -> bool:
    return hasattr(server_args, "_eagle3_on_fault")


def stops_on_fault(server_args: Any) -> bool:
    choice = getattr(server_args, "_eagle3_on_fault", None) or os.environ.get(_VARIABLE)
    if choice and choice not in _ON_FAULT:
        raise UserError(f"{_VARIABLE} is {shown(choice)}", f"set it to {' or '.join(_ON_FAULT)}")
    return choice == "error"
