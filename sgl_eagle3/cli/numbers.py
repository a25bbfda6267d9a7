"""Argument types whose errors say what was expected."""

import argparse
import contextlib
import math
from collections.abc import Callable


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text!r}")
    return int(text)


def zero_or_from(least: int) -> Callable[[str], int]:
    """For a size that 0 turns off."""

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or 0 < int(text) < least:
            expected = f"0, or a whole number from {least} on"
            raise argparse.ArgumentTypeError(f"expected {expected}, found {text!r}")
        return int(text)

    return parse


def positives(text: str) -> list[int]:
    return [positive(each) for each in text.split(",")]


def amount(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number that is 0 or more, found {text!r}")


def positive_amount(text: str) -> float:
    with contextlib.suppress(argparse.ArgumentTypeError):
        if amount(text):
            return amount(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, found {text!r}")


def share(text: str) -> float:
    with contextlib.suppress(argparse.ArgumentTypeError):
        if positive_amount(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1, found {text!r}")
