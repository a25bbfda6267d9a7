"""The window that a head is trained for, and then recommends."""

from collections.abc import Sequence

_SMALLEST = 512  # so that short prompts never meet it
_COVERED_SHARE = 0.9


def usual_window(lengths: Sequence[int]) -> int:
    """Holds most texts whole. The longest few would teach a wider one too little."""
    return covering_window(sorted(lengths)[int(_COVERED_SHARE * (len(lengths) - 1))])


def covering_window(length: int) -> int:
    return max(_SMALLEST, 1 << (length - 1).bit_length())
