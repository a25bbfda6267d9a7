"""On/off environment variables."""

import os

_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def switch(variable: str) -> bool | None:
    """None when it says neither."""
    return _WORDS.get(os.environ.get(variable, "").strip().lower())


def is_off(variable: str) -> bool:
    return switch(variable) is False
