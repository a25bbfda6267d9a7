"""Sends each character once, though a step may end inside one.

Until a step ends on a whole character, SGLang's detokenizer sends its text up to the last word
boundary that it can guess. When a later guess is shorter, it sends the difference again.
"""

from collections.abc import Callable

from sgl_eagle3_srt.base.scope import speculates


def whole_characters(original: Callable[[str], str], text: str) -> str:
    """Unlike the guess, these only grow."""
    return text.rstrip("\ufffd") if speculates() else original(text)
