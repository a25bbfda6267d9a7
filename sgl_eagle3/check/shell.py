"""Splits pasted shell text into commands and words. Runs nothing."""

import re
import shlex
from collections.abc import Mapping

from sgl_eagle3.check.flag_file import FlagError

_CONTINUATION = re.compile(r"\\[ \t]*\r?\n|(?<=\s)\\(?=\s)")  # the second has lost its line break
_TOKEN = re.compile(
    r"""
      (?P<word> (?! \d> | `?\#) (?: \$\([^()]*\) | `[^`]*` | <[\w ./:-]+>  # these stay as written
                                  | [^\s'"\\`<>|&;] | \\. | '[^']*' | "(?:[^"\\]|\\.)*" )+ )
    | (?P<skip> \#[^\n]* | `\#[^`]*` | [\d&]?(?:>>?|<)&?[ \t]*[^\s|&;]*
              | \s+(?=--|\#) | [^\S\n]+ | \\\Z )              # YAML folds lines without backslashes
    | (?P<end>  [\n|&;] )
    | (?P<bad>  . )
    """,
    re.VERBOSE | re.DOTALL,
)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?-([^{}]*))?\}")


def commands_in(text: str) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for token in _TOKEN.finditer(_CONTINUATION.sub("", text)):
        if token["word"]:
            commands[-1].append(_QUOTED.sub(lambda part: shlex.split(part[0])[0], token["word"]))
        elif token["end"]:
            commands.append([])
        elif token["bad"]:
            message = f"the launch line has a {token['bad']} that is never closed"
            raise FlagError(message, "close it, or give the line as words")
    return [command for command in commands if command]


def expanded(word: str, variables: Mapping[str, str]) -> str:
    """An unset variable stays as it is written, so that an error can name it."""

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if match[3] is not None:
            return variables.get(name) or match[3]
        return variables.get(name, match[0])

    return _VARIABLE.sub(value, word)
