"""Finds the launch in straight-line shell text, and names whatever it does not read. Runs nothing.

A value that only running could tell carries a mark, which travels with it into other variables.
So `LOG=$(date)` harms nothing until the launch uses it.
"""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from sgl_eagle3.launch.options import FlagError

PROGRAM = re.compile(r"sglang\w*[./]launch_server|sglang[\s\\]+serve")
_MARK, _BREAK, _QUOTE = "\0", "\1", "\2"  # around an unknown; between words; keeps "" a word

_GROUP = r"\([^()'\"\\]*+\)"
for _ in range(3):  # as deep as "$(cd "$(dirname "$0")" && pwd)"
    _GROUP = rf"""\((?:{_GROUP}|\\.|'[^']*'|"(?:\${_GROUP}|\\.|[^"\\])*+"|[^()'"\\])*+\)"""
_DOLLAR = rf"\$(?:{_GROUP}|\{{(?:[^{{}}]|\{{[^{{}}]*\}})*+\}}|[A-Za-z_]\w*|[\d@*#?$!-])|`[^`]*`"
_PLACEHOLDER = r"<\w[\w ./:-]*(?<! )>"
_PART = rf"""{_DOLLAR}|{_PLACEHOLDER}|\\.|\$?'[^']*'|\$?"(?:{_DOLLAR}|\\.|[^"\\])*+\""""
_WORD = rf"""(?:{_PART}|[^ \t\n'"\\`<>|&;()])++"""
_TOKEN = re.compile(
    rf"""(?P<skip>[ \t]+|\\\n|\\\Z|#[^\n]*|`#[^`]*`"""
    rf"|(?!{_PLACEHOLDER})[\d&]?(?:>>?|<<<|<)&?[ \t]*{_WORD})"  # a redirection
    rf"|(?P<word>{_WORD})|(?P<end>&&|\|\||[\n|&;])|(?P<other><<|\(\(|\( *\)|.)",
    re.DOTALL | re.ASCII,
)
_PARTS = re.compile(rf"{_PART}|\*|\{{(?=[^{{}}]*(?:,|\.\.))", re.DOTALL | re.ASCII)
_PARTS_IN_QUOTES = re.compile(rf'{_DOLLAR}|\\[$`"\\\n]|\$[({{\[]|`', re.DOTALL | re.ASCII)
_VARIABLE = re.compile(r"""\$\{?([A-Za-z_]\w*)(?:(:?)([-?])("?)([^'"\\`]*?)\4)?\}?""")
_CONTINUATION = re.compile(r"('[^']*'|\\.)|\\\n")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)

# Searched in a command's words as they are written, with one word on each line.
_NOT_READ = {
    r"""\A((-|---|[\w.-]+:)$|[\[{]["']|\[\n.*,$)""": "YAML or JSON, such as a manifest,",
    r"\A(FROM|ENV|CMD|ENTRYPOINT)$": "a Dockerfile",
    r"\A(\[\w+\]$|ExecStart=)": "a service file",
    r"\A```": "a Markdown fence",
    r"\A(if|case|for|select|while|until)$": "control flow ({})",
    r"\A(function|\{)$|^\( *\)$": "a function or a group of commands",
    r"=\n\($|\A\w+\[|\$\{\w+\[[@*]": "an array",
    r"\$\(\(|\$\[|^\(\($|\Alet$": "arithmetic",
    r"^[()]$": "a subshell",
    r"^<<$": "a here-document",
    r"""^['"`]$""": "a {} that is never closed",
    r"^[<>]$": "a redirection without a file",
    r"^\\[ \t]|\\[ \t]+$": "a space after a backslash, which continues no line,",
    r"\A(source|\.)$(?!\n.*(bin/activate|conda\.sh)\"?$)": "another file, taken in by `{}`,",
    r"\A(eval|alias|read|readarray|mapfile|getopts|declare|typeset|local|pushd|popd)$": "`{}`",
    r"\A(export\n-|unset\n-[^v]|printf\n-v|set\n(.*\n)*(-[a-z]*a[a-z]*|allexport)$|IFS=)"
    r"|\$\{\w+:?=": "this way to set variables",
}
_ONLY_MENTION = ("echo", "printf", "pkill", "pgrep", "grep", "export", "readonly", ":")


def unknown(what: str) -> str:
    return f"{_MARK}{what}{_MARK}"


def unknowns(words: Iterable[str]) -> list[str]:
    return [what for word in words for what in word.split(_MARK)[1::2]]


def not_read(what: str) -> FlagError:
    remedy = "write the launch out as one command with plain values, and check that"
    return FlagError(f"{what} is not read, so the launch is not known", remedy)


@dataclass
class _Command:
    line: int
    before: str  # the operators on either side
    after: str = "\n"
    words: list[str] = field(default_factory=list)  # as they are written


def find_launch(text: str, environment: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """The words and the environment that bash would give it. A lone command counts as one."""
    if "\r" in text:
        message = "this text has a Windows line end, which bash takes for part of a word"
        raise FlagError(message, "save it with Unix line ends, as dos2unix does")
    commands = _unfolded(list(_commands(text)), text)
    variables, exported = dict(environment), set(environment)
    listed: set[str] = set()  # changed in the present list of commands, such as `a && b`
    doubtful: set[str] = set()  # known only to the rest of that list
    toggled: set[str] = set()  # by export or unset
    maybe_exported: dict[str, str] = {}
    launches: list[tuple[list[str], dict[str, str]]] = []
    for command in commands:
        if not launches:  # what follows cannot change it
            _vet(command)
        assigned, words = _expanded(command, variables)
        is_launch = PROGRAM.search(" ".join(words)) and words[0] not in _ONLY_MENTION
        if is_launch or len(commands) == 1:
            passed = {name: variables[name] for name in exported & variables.keys()}
            launches.append((words, passed | maybe_exported | assigned))
            continue
        changed = _apply(words, assigned, variables, exported)
        toggled |= changed if words[:1] in (["export"], ["unset"]) else set()
        listed = changed | (listed if command.before in ("&&", "||", "|") else set())
        if command.after in ("|", "&"):  # in a subshell
            doubtful |= listed
        elif command.before in ("&&", "||", "|"):
            doubtful |= changed
        if command.after != "&&" or command.before in ("||", "|"):
            what = f"a variable that control flow (&&, ||, | or &) decides on line {command.line}"
            variables |= dict.fromkeys(doubtful, unknown(what))
            maybe_exported |= dict.fromkeys(doubtful & toggled, unknown(what))
            doubtful.clear()
    if len(launches) != 1:
        raise FlagError(f"this text holds {len(launches)} launches", "check one at a time")
    return launches[0]


def _commands(text: str) -> Iterator[_Command]:
    command, line = _Command(1, "\n"), 1
    for token in _TOKEN.finditer(text + "\n"):
        if token["end"] and command.words:
            command.after = token["end"]
            yield command
            command = _Command(line, token["end"])
        elif not (token["end"] or token["skip"]):
            command.line = command.line if command.words else line
            command.words.append(_CONTINUATION.sub(r"\1", token[0]))
        line += token[0].count("\n")
    if command.words:
        yield command


def _unfolded(commands: list[_Command], text: str) -> list[_Command]:
    """YAML folds the lines of a block into one. In a script, they have lost a backslash."""
    starts = [each.words[0].startswith("--") for each in commands[1:] if each.before == "\n"]
    is_folded = all(starts) and not re.search(r"\A\W*#!|\\\s*\n", text)
    result = commands[:1]
    for command in commands[1:]:
        if not command.words[0].startswith("--"):
            result.append(command)
        elif is_folded and command.before == "\n":
            result[-1].words += command.words
            result[-1].after = command.after
        elif PROGRAM.search(" ".join(result[-1].words)) or result[-1].before == "\n":
            for earlier in result:
                _vet(earlier)
            raise FlagError(
                f"line {command.line} begins with a flag, but the command has ended before it",
                "end each line of the command with a backslash, with no comment or blank line",
            )
    return result


def _vet(command: _Command) -> None:
    lines = "\n".join(word.replace("\n", " ") for word in command.words)
    for pattern, what in _NOT_READ.items():
        if match := re.search(pattern, lines, re.MULTILINE):
            raise not_read(f"line {command.line}: {what.format(match[0])}")
    if command.words[0] == "exit" and command.before not in ("&&", "||"):
        raise FlagError(f"line {command.line} ends the script before its launch", "remove it")


def _apply(
    words: list[str], assigned: dict[str, str], variables: dict[str, str], exported: set[str]
) -> set[str]:
    """Returns the names that this command changes."""
    program, *arguments = words or [""]
    names = {each.partition("=")[0] for each in arguments}
    if program in ("export", "readonly", "unset") and (what := unknowns(names)):
        raise not_read(f"{what[0]}, after `{program}`,")
    if not program:
        variables |= assigned
        return set(assigned)
    if program in ("export", "readonly"):
        variables |= dict(each.split("=", 1) for each in arguments if "=" in each)
        exported |= names if program == "export" else set()
    elif program == "unset":
        exported -= names
        for name in names:
            variables.pop(name, None)
    elif program == "cd":
        folder = arguments[-1] if arguments else "~"
        folder = folder if unknowns([folder]) else os.path.expanduser(folder)
        variables["PWD"] = os.path.join(variables.get("PWD", ""), folder)
        return {"PWD"}
    else:
        return set()
    return names


def _expanded(command: _Command, variables: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """The assignments before the program, and the other words."""
    assigned: dict[str, str] = {}
    words: list[str] = []
    for word in command.words:
        match = _ASSIGNMENT.fullmatch(word)
        if match and words[:1] in ([], ["export"], ["readonly"]):
            known = variables if words else variables | assigned
            value = known.get(match[1], "") if match[2] else ""
            value += _unquoted(match[3], known, command.line, splits=False).replace(_QUOTE, "")
            if words:
                words.append(f"{match[1]}={value}")
            else:
                assigned[match[1]] = value
        else:
            pieces = _unquoted(word, variables, command.line, splits=True).split(_BREAK)
            words += [piece.replace(_QUOTE, "") for piece in pieces if piece]
    return assigned, words


def _unquoted(word: str, variables: Mapping[str, str], line: int, splits: bool) -> str:
    def in_quotes(match: re.Match[str]) -> str:
        part = match[0]
        if part[0] == "\\":
            return part[1].strip("\n")
        if variable := _VARIABLE.fullmatch(part):
            name, colon, operator, quote, default = variable.groups()
            if name in variables and (variables[name] or not colon):
                return variables[name]
            if operator != "-":
                return unknown(f"the unset variable {name} on line {line}")
            if not (quote and (" " in default or not default)):
                return _PARTS_IN_QUOTES.sub(in_quotes, default)
        if part.startswith(("$(", "`")):
            return unknown(f"a command substitution on line {line}")
        if re.match(r"\$\{?[\d@*]", part):
            return unknown(f"an argument of the script on line {line}")
        return unknown(f"a {'placeholder' if part[0] == '<' else 'shell expansion'} on line {line}")

    def bare(match: re.Match[str]) -> str:
        part = match[0]
        if part[0] == '"':
            return _QUOTE + _PARTS_IN_QUOTES.sub(in_quotes, part[1:-1])
        if part[0] in "'\\":
            return "" if part == "\\\n" else _QUOTE + shlex.split(part)[0]
        value = part if part in "*{" and not splits else in_quotes(match)
        if not splits or _MARK in value:
            return value
        return re.sub(r"[ \t\n]+", _BREAK, value).replace("*", unknown(f"a * on line {line}"))

    return _PARTS.sub(bare, word)
