"""Argument types whose errors say what was expected."""

import argparse
import contextlib
import math
from collections.abc import Callable
from typing import TypeVar

N = TypeVar("N", int, float)


def _number(kind: type[N], is_valid: Callable[[N], bool], expected: str) -> Callable[[str], N]:
    def parse(text: str) -> N:
        with contextlib.suppress(ValueError):
            if is_valid(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {expected}, found {text!r}")

    return parse


positive = _number(int, lambda n: n > 0, "a whole number above 0")
amount = _number(float, lambda x: 0 <= x < math.inf, "a number that is 0 or more")
positive_amount = _number(float, lambda x: 0 < x < math.inf, "a number above 0")
share = _number(float, lambda x: 0 < x <= 1, "a number above 0 and at most 1")


def positives(text: str) -> list[int]:
    return [positive(each) for each in text.split(",")]


def zero_or_from(least: int) -> Callable[[str], int]:
    """For a size that 0 turns off."""
    return _number(int, lambda n: n == 0 or n >= least, f"0, or a whole number from {least} on")
