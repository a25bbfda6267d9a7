"""On/off environment variables."""

import os
from collections.abc import Mapping

_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def switch(variable: str, environment: Mapping[str, str] | None = None) -> bool | None:
    """None when it says neither."""
    environment = os.environ if environment is None else environment
    return _WORDS.get(environment.get(variable, "").strip().lower())


def is_off(variable: str) -> bool:
    return switch(variable) is False
