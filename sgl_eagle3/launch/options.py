"""The flags of each tested SGLang, with ours, and a launch's words grouped by them.

An option knows which of its words may be keys, so that they stay out of what we print.
test/support/flag_tables.py writes the tables.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sgl_eagle3.errors import HIDDEN, UserError, sanitized, without_credentials

# A row is a flag's names, then argparse's nargs and the choices, or "removed" and its successors.
# A "!" after nargs marks a flag that SGLang does not take from a --config file.
TABLES = Path(__file__).with_name("flag_tables")
VERSIONS = ("0.5.23", "1.0.1")

ALGORITHM = "--speculative-algorithm"
BACKEND_FLAGS = tuple(
    f"--{role}attention-backend" for role in ("", "prefill-", "decode-", "speculative-draft-")
)

_NAME = re.compile(r"-*[\w.-]*")
_NEGATIVE_NUMBER = re.compile(r"-\d*\.?\d+")
_SECRET = re.compile(r"(api.?key|password|secret|token|(extra|linker|watermark)-config)$", re.I)
_GLUED_TO_SECRET = re.compile(r"(.*?(?:api.?key|password)).+", re.I)


class FlagError(UserError):
    """Wrong usage, as opposed to a wrong head."""


@dataclass(frozen=True)
class Flag:
    name: str
    nargs: str
    choices: tuple[str, ...] = ()
    in_files: bool = True

    @property
    def field(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def is_removed(self) -> bool:
        return self.nargs == "removed"

    def takes(self, count: int) -> bool:
        limits = {"0": count == 0, "1": count == 1, "?": count <= 1, "+": count >= 1}
        return limits.get(self.nargs, True)

    def allows(self, value: str) -> bool:
        value = value.upper() if self.name == ALGORITHM else value
        return not self.choices or value in self.choices


@functools.cache
def flags_of(version: str) -> dict[str, Flag]:
    """By every name and alias."""
    flags: dict[str, Flag] = {}
    for row in (TABLES / f"{version}.txt").read_text().splitlines():
        spellings, nargs, *choices = row.split()
        names = spellings.split(",")
        flag = Flag(names[0], nargs.removesuffix("!"), tuple(choices), not nargs.endswith("!"))
        flags |= dict.fromkeys(names, flag)
    return flags


def completions(name: str, version: str) -> list[str]:
    """What `name` can stand for. As in argparse, it is a flag if there is exactly one."""
    flags = flags_of(version)
    return [name] if name in flags else [each for each in flags if each.startswith(name)]


def find_flag(name: str, *versions: str) -> Flag | None:
    """In the first of `versions` that knows it; by default, in any tested version."""
    for version in versions or VERSIONS:
        if len(names := completions(name, version)) == 1:
            return flags_of(version)[names[0]]
    return None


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
