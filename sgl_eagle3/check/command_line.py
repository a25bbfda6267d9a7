"""Finds the models, the variables and SGLang's flags in a launch as people have it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from sgl_eagle3.check.flag_file import FlagError
from sgl_eagle3.check.options import is_flag
from sgl_eagle3.check.shell import commands_in, expanded

_MODULE = re.compile(r"(-m)?sglang\w*\.launch_server|(.*/)?sglang/launch_server\.py")
_PROGRAM_IN_TEXT = re.compile(r"sglang\w*[./]launch_server|sglang[\s\\]+serve")
_FLAG_AND_MORE = re.compile(r"\s+--|--[\w-]+(=[\w./-]+\s+--|\s)")
_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_ASSIGNMENT = re.compile(r"(?:--env=)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_OF_SERVE_ONLY = {"--model-type": 1, "--dry-run": 0}  # and how many values each takes


@dataclass
class CommandLine:
    models: list[str] = field(default_factory=list)  # TARGET and HEAD, where given as such
    flags: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    is_whole: bool = False  # it names the program, so what it leaves out is really off


def read_command_line(words: Sequence[str]) -> CommandLine:
    line = CommandLine()
    words = _unquoted(words, line.variables)
    start = flags_start(words)
    if start is None:
        while words and _ASSIGNMENT.fullmatch(words[0]) and not os.path.exists(words[0]):
            _assign([words.pop(0)], line.variables)
        if "-m" in words[:4] and any(map(_PYTHON.fullmatch, words[:2])):
            raise FlagError("this line does not start SGLang", "write -m sglang.launch_server")
        line.models = list(takewhile(lambda word: not is_flag(word), words))[:2]
        line.flags = words[len(line.models) :]
        return line
    before, line.flags, line.is_whole = words[:start], words[start:], True
    if all(map(_could_be_model, before[:2])) and len(before) > 2:
        line.models = before[:2]
    _assign(before, line.variables)
    if before[-1] == "serve":
        line.flags = _flags_of_serve(line.flags)
    return line


def flags_start(words: Sequence[str]) -> int | None:
    """Where the program's name ends, behind whatever wraps it: nohup, uv, docker and the like."""
    for index, word in enumerate(words):
        is_serve = word == "serve" and index and os.path.basename(words[index - 1]) == "sglang"
        if is_serve or _MODULE.fullmatch(word):
            return index + 1
    return None


def _unquoted(words: Sequence[str], variables: dict[str, str]) -> list[str]:
    """Opens the strings that hold a launch, such as that of `bash -c`, or several flags."""
    result: list[str] = []
    for word in words:
        is_text = any(map(str.isspace, word)) and not os.path.exists(word)
        may_be_value = any(map(is_flag, result))
        holds_flags = _FLAG_AND_MORE.match(word) or (" --" in word and not may_be_value)
        holds_launch = _PROGRAM_IN_TEXT.search(word) and flags_start(result) is None
        if is_text and (holds_flags or holds_launch):
            opened = _launch_in(word, variables)
            result += opened if opened == [word] else _unquoted(opened, variables)
        else:
            result.append(word)
    return result


def _launch_in(text: str, variables: dict[str, str]) -> list[str]:
    commands = commands_in(text)
    launches = [each for each in commands if _PROGRAM_IN_TEXT.search(" ".join(each))] or commands
    if len(launches) != 1:
        raise FlagError(f"this text holds {len(launches)} launches", "check one at a time")
    for command in commands[: commands.index(launches[0])]:
        _assign([expanded(word, os.environ | variables) for word in command], variables)
    words = ((word, expanded(word, os.environ | variables)) for word in launches[0])
    return [value for word, value in words if value or not word]  # an empty $EXTRA is no word


def _assign(words: Sequence[str], variables: dict[str, str]) -> None:
    variables.update((each[1], each[2]) for each in map(_ASSIGNMENT.fullmatch, words) if each)


def _could_be_model(word: str) -> bool:
    is_program = os.path.isfile(word) or _PYTHON.fullmatch(word)
    return os.path.isdir(word) or ("/" in word and not (is_program or _ASSIGNMENT.fullmatch(word)))


def _flags_of_serve(words: Sequence[str]) -> list[str]:
    flags, skip = [], 0
    for word in words:
        name, equals, _ = word.partition("=")
        if skip:
            skip -= 1
        elif name in _OF_SERVE_ONLY:
            skip = 0 if equals else _OF_SERVE_ONLY[name]
        else:
            flags.append(word)
    return ["--model-path", *flags] if flags and not is_flag(flags[0]) else flags
