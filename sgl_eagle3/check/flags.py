"""Read a Launch from `launch_server`'s flags, as pasted from a command line."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NoReturn

from sgl_eagle3.check.launch import Launch, tree_window_switch
from sgl_eagle3.errors import UserError, shown

_NOT_FLAGS = ("gpus", "kernels", "corrects_tree_window", "sglang_version")
_ALIASES = {
    "tp_size": ("--tp", "--tensor-parallel-size"),
    "pp_size": ("--pipeline-parallel-size",),
    "dp_size": ("--dp", "--data-parallel-size"),
    "attn_dp_size": ("--attention-data-parallel-size",),
    "attn_cp_size": ("--attention-context-parallel-size",),
    # Abbreviations from SGLang's own examples. Others could be mistaken for flags we do not know.
    "speculative_algorithm": ("--speculative-algo",),
    "context_length": ("--context-len",),
}
_DTYPES = ("auto", "half", "float16", "bfloat16", "float", "float32")


class FlagError(UserError):
    """Wrong usage, as opposed to a wrong head."""


def parse_launch_flags(flags: Sequence[str], gpus: tuple[str, ...] = ()) -> Launch:
    given, _ = _parser().parse_known_args(flags)
    corrected = tree_window_switch(getattr(given, "device", None))
    return Launch(**vars(given), gpus=gpus, corrects_tree_window=corrected)


def ignored_flags(flags: Sequence[str]) -> list[str]:
    """Those that do not bear on the draft, with their values."""
    return _parser().parse_known_args(flags)[1]


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for field in fields(Launch):
        if field.name not in _NOT_FLAGS:
            names = [f"--{field.name.replace('_', '-')}", *_ALIASES.get(field.name, ())]
            parser.add_argument(*names, dest=field.name, **_options(field.name, field.type))
    return parser


def _options(name: str, annotation: object) -> dict[str, Any]:
    if annotation is bool:
        return {"action": "store_true"}
    if annotation in (int, int | None):
        return {"type": _count(least=0 if name == "speculative_num_steps" else 1)}
    return {"choices": _DTYPES} if name == "dtype" else {}


def _count(least: int) -> Callable[[str], int]:
    units = {"k": 10**3, "M": 10**6, "Ki": 2**10, "Mi": 2**20}

    def count(text: str) -> int:
        unit = next((unit for unit in units if text.endswith(unit)), "")
        digits = text.removesuffix(unit)
        if not digits.isdecimal() or len(digits) > 10 or int(digits) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(digits) * units.get(unit, 1)

    return count


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FlagError(shown(message), "write the flag as sglang.launch_server takes it")
