"""Groups the words of a launch into options, and keeps their secrets out of what we print."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from sgl_eagle3.check.flag_table import find_flag
from sgl_eagle3.errors import HIDDEN, sanitized, without_credentials

_NAME = re.compile(r"-*[\w.-]*")
_NEGATIVE_NUMBER = re.compile(r"-\d*\.?\d+")
_SECRET = re.compile(r"(api.?key|password|secret|token|(extra|linker|watermark)-config)$", re.I)
_GLUED_TO_SECRET = re.compile(r"(.*?(?:api.?key|password)).+", re.I)


@dataclass
class Option:
    """A flag as it was typed, and the words up to the next. The first may have no flag."""

    name: str
    values: list[str] = field(default_factory=list)
    has_equals: bool = False

    @property
    def label(self) -> str:
        """The name, without a value that a slip of the finger has joined to it."""
        name = _NAME.findall(self.name)[0]
        if glued := _GLUED_TO_SECRET.fullmatch(name):
            name = glued[1]
        return sanitized(name if name == self.name else name + HIDDEN)

    @property
    def is_secret(self) -> bool:
        flag = find_flag(self.name) if self.name else None
        return bool(_SECRET.search(flag.name if flag else self.name))

    @property
    def secrets(self) -> list[str]:
        """An unknown flag may be a misspelt --api-key, and a word too many a key without one."""
        flag = find_flag(self.name) if self.name else None
        if flag is None or self.is_secret:
            return self.values
        return [] if flag.takes(len(self.values)) else self.values[flag.takes(1) :]


def options_of(words: Sequence[str]) -> list[Option]:
    options = [Option("")]
    for word in words:
        name, equals, value = word.partition("=")
        last = options[-1]
        # A random key may begin with a dash.
        if not is_flag(word) or (last.is_secret and not last.values and not find_flag(name)):
            last.values.append(word)
        else:
            options.append(Option(name, [value] if equals else [], bool(equals)))
    return options if options[0].values else options[1:]


def is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-" and not _NEGATIVE_NUMBER.fullmatch(word)


def redacted(words: Sequence[str]) -> list[str]:
    """`words` as they were typed, apart from the keys."""
    result = []
    for option in options_of(words):
        values = [HIDDEN if each in option.secrets else each for each in option.values]
        first = f"{option.label}={values.pop(0)}" if option.has_equals else option.label
        result += [first, *values] if option.name else values
    return list(map(without_credentials, result))


def without_secrets(text: str, options: Iterable[Option]) -> str:
    """For a message that others wrote, such as argparse or a server."""
    for option in options:
        text = text.replace(option.name, option.label)
        for value in filter(None, option.secrets):
            text = re.sub(rf"(?<![\w-]){re.escape(value)}(?![\w-])", HIDDEN, text)
    return without_credentials(text)
