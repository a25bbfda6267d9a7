"""Argument types whose errors say what was expected."""

import argparse
import contextlib
import math


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, found {text!r}")
    return int(text)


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
