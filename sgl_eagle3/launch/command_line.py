"""Finds the models, the variables and SGLang's flags in a launch as people have it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from pathlib import PurePath
from typing import Any, NamedTuple

from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import Findings
from sgl_eagle3.launch.flags import CONFIG, HEAD, TARGET, read_flags
from sgl_eagle3.launch.options import VERSIONS, FlagError, find_flag, is_flag, options_of
from sgl_eagle3.launch.settings import VARIABLES, Launch
from sgl_eagle3.launch.shell import PROGRAM, find_launch, not_read, unknown, unknowns
from sgl_eagle3.variables import switch

CONTAINERS = ("docker", "nerdctl", "podman")
_WITH_THEIR_OWN_ENVIRONMENT = ("sudo", "su", "ssh", "kubectl", "apptainer", "singularity", "tmux")
_MODULE = re.compile(r"(-m)?sglang\w*\.launch_server|(.*/)?sglang/launch_server\.py")
_FLAG_AND_MORE = re.compile(r"\s+--|--[\w-]+(=[\w./-]+\s+--|\s)")
_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_ASSIGNMENT = re.compile(r"(?:--env=|-e=?)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_OF_SERVE_ONLY = {"--model-type": 1, "--dry-run": 0}  # and how many values each takes
_MOST_SHELLS = 4  # within each other
# Wrappers that change neither variables nor paths, and their subcommands.
_HARMLESS = (
    *("$", "bash", "sh", "command", "env", "exec", "nice", "ionice", "nohup", "numactl", "setsid"),
    *("srun", "stdbuf", "taskset", "time", "timeout", "uv", "poetry", "run", "sglang", "serve"),
)
_PATH_FLAGS = ("--model-path", "--speculative-draft-model-path", CONFIG)
_PLUGIN, _ALLOWED_PLUGINS = "SGL_EAGLE3", "SGLANG_PLUGINS"


@dataclass
class CommandLine:
    environment: dict[str, str]  # the server's; PWD is the folder in which it starts
    models: list[str] = field(default_factory=list)  # TARGET and HEAD, where given as such
    flags: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # of what wraps the program
    mounts: dict[str, str] | None = None  # in a container: the host's folder, by its path there
    is_whole: bool = False  # it names the program, so what it leaves out is really off


def read_command_line(words: Sequence[str]) -> CommandLine:
    line = CommandLine(os.environ | {"PWD": os.getcwd()})
    words = _with_flags_apart(words, line)
    start = _text_at(words) or flags_start(words) or 0
    if start >= 2 and all(map(_could_be_model, words[:2])) and flags_start(words[:2]) is None:
        line.models, words = words[:2], words[2:]
    for depth in range(_MOST_SHELLS):
        at = _text_at(words)
        if at is None or (depth and not at):  # only behind `bash -c` or the like is it run
            break
        _pass_through(words[:at], line)
        if what := unknowns(words[at : at + 1]):
            raise not_read(what[0])
        inner, line.environment = find_launch(words[at], line.environment)
        words = inner + words[at + 1 :]
    if (end := flags_start(words)) is not None:
        _pass_through(words[:end], line)
        line.flags = _flags_of_serve(words[end:]) if words[end - 1] == "serve" else words[end:]
        line.flags = [_on_the_host(*pair, line) for pair in pairwise(["", *line.flags])]
        line.is_whole = True
        return line
    while words and _ASSIGNMENT.fullmatch(words[0]) and not os.path.exists(words[0]):
        _pass_through([words.pop(0)], line)
    if _text_at(words) is not None or ("-m" in words[:4] and any(map(_PYTHON.match, words[:2]))):
        if what := unknowns(words):
            raise not_read(what[0])
        raise FlagError("this line does not start SGLang", "write python -m sglang.launch_server")
    line.models = list(takewhile(lambda word: not is_flag(word), words))[:2]
    line.flags = words[len(line.models) :]
    return line


def flags_start(words: Sequence[str]) -> int | None:
    """Where the program's name ends, behind whatever wraps it: nohup, uv, docker and the like."""
    for index, word in enumerate(words):
        is_serve = word == "serve" and index and os.path.basename(words[index - 1]) == "sglang"
        if is_serve or _MODULE.fullmatch(word):
            return index + 1
    return None


def _is_text(word: str) -> bool:
    return any(map(str.isspace, word)) and not os.path.exists(word)


def _text_at(words: Sequence[str]) -> int | None:
    """The string that holds the launch, such as a script or that of `bash -c`."""
    before = enumerate(words[: flags_start(words)])
    return next((at for at, word in before if _is_text(word) and PROGRAM.search(word)), None)


def _with_flags_apart(words: Sequence[str], line: CommandLine) -> list[str]:
    """Our own command line may hold several flags in one string. A script's may not."""
    result: list[str] = []
    for index, word in enumerate(words):
        may_be_value = any(map(is_flag, result))
        holds_flags = _FLAG_AND_MORE.match(word) or (re.search(" --|\n", word) and not may_be_value)
        if holds_flags and _is_text(word) and index != _text_at(words):
            opened, line.environment = find_launch(word, line.environment)
            result += opened
        else:
            result.append(word)
    return result


def _pass_through(wrappers: Sequence[str], line: CommandLine) -> None:
    """What the words before a program do to its environment."""
    outer, folder = line.environment, {"PWD": line.environment.get("PWD", "")}
    for previous, word in pairwise(["", *wrappers]):
        program = "env" if previous == "env" and is_flag(word) else os.path.basename(word)
        if assignment := _ASSIGNMENT.fullmatch(word):
            line.environment[assignment[1]] = assignment[2]
        elif program in CONTAINERS:
            outer, line.environment = line.environment, dict(folder)
            line.mounts = {}
        elif program in _WITH_THEIR_OWN_ENVIRONMENT or (program == "env" and is_flag(word)):
            doubt = unknown(f"what `{program}` passes on")
            line.environment = dict.fromkeys(line.environment, doubt) | folder
        elif word.startswith(("--env-file", "--export")):
            line.unread.append(f"the environment from {word.partition('=')[0]}")
        elif previous in ("-e", "--env") or word.startswith("--env="):
            name = word.removeprefix("--env=")
            line.environment |= {name: outer[name]} if name in outer else {}
        elif line.mounts is not None:
            _note_mount(previous, word, line.mounts, line.unread)
        elif not _is_harmless(previous, word):
            line.unread.append(f"what `{sanitized(program)}` does to the launch")
        if not assignment:
            line.unread += unknowns([word])


def _is_harmless(previous: str, word: str) -> bool:
    """Also true of a wrapper's flags and values, and of an unknown, which is named as such."""
    is_value = (is_flag(previous) and previous != "--") or word[:1].isdigit()
    is_program = _PYTHON.fullmatch(word) or _MODULE.fullmatch(word)
    is_known = os.path.basename(word) in _HARMLESS or is_program or unknowns([word])
    return bool(is_flag(word) or is_value or is_known)


def _note_mount(previous: str, word: str, mounts: dict[str, str], unread: list[str]) -> None:
    if word.startswith(("--mount", "--volumes-from")):
        unread.append(f"the folder from {word.partition('=')[0]}")
    elif previous in ("-v", "--volume") or word.startswith(("-v", "--volume=")):
        outside, _, rest = re.sub(r"^(--volume=|-v=?)", "", word).partition(":")
        if inside := rest.partition(":")[0]:
            is_folder = outside.startswith(("/", ".", "~"))  # else the name of a volume
            source = os.path.expanduser(outside) if is_folder else unknown("a container's volume")
            mounts[os.path.normpath(inside)] = source


def _on_the_host(previous: str, word: str, line: CommandLine) -> str:
    """A word of the flags, with a container's path to a model or a --config file as the host's."""
    name, equals, path = word.partition("=") if is_flag(word) else (previous, "", word)
    flag = find_flag(name) if is_flag(name) else None
    if line.mounts is None or not (flag and flag.name in _PATH_FLAGS and path):
        return word
    if flag.name == CONFIG and not line.models:
        line.unread.append(f"what the paths in {CONFIG} mean in the container")
    for inside in sorted(line.mounts, key=len, reverse=True):
        if PurePath(path).is_relative_to(inside):
            outside = PurePath(line.mounts[inside], PurePath(path).relative_to(inside))
            return f"{name}={outside}" if equals else str(outside)
    if os.path.exists(path) and not line.models:
        line.unread.append(f"the image's own {sanitized(path)}")
    return word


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


def vet_unknowns(line: CommandLine) -> None:
    """No report rests on an unknown. One that is only an ignored flag's value leaves a warning."""
    for name in (_PLUGIN, _ALLOWED_PLUGINS, *VARIABLES):
        if what := unknowns([line.environment.get(name, "")]):
            raise not_read(f"{what[0]}, which decides {name},")
    needed = {*Launch.__dataclass_fields__, *(TARGET, HEAD)[len(line.models) :]}
    for option in options_of(line.flags):
        if what := unknowns([option.name, *option.values]):
            flag = find_flag(option.name) if option.name else None
            is_plain = flag and flag.takes(len(option.values)) and not flag.choices
            if not (flag and is_plain) or flag.field in needed or flag.name == CONFIG:
                raise not_read(what[0])
            line.unread += [] if option.is_secret else what  # a key is never written out
    if what := unknowns(line.models):
        raise not_read(what[0])


class LaunchToCheck(NamedTuple):
    target: str
    head: str | None
    launch: Launch
    findings: Findings  # on the line itself
    ignored: list[str]  # the flags that do not bear on a draft


def launch_to_check(line: CommandLine, gpus: tuple[str, ...], version: str | None) -> LaunchToCheck:
    """Relative paths, such as that of --config, begin in the present folder."""
    reading = read_flags(line.flags, [version] if version else VERSIONS)
    values, found = reading.values, reading.findings
    models = dict(zip((TARGET, HEAD), line.models, strict=False))
    target, head = (models.get(name, values.get(name)) for name in (TARGET, HEAD))
    algorithm = values.get("speculative_algorithm")
    if not target or not (head or algorithm or line.is_whole):
        missing = "head" if target else "target"
        causes = [f"{each.message.splitlines()[0]}; {each.remedy}" for each in found]
        raise FlagError(
            "\n  ".join([f"no {missing} is given", *causes]),
            "give TARGET and HEAD before the launch flags, or a line that names both",
        )

    given: dict[str, Any] = {"gpus": gpus}
    if version:
        given["sglang_version"] = tuple(map(int, version.split(".")))
    if not algorithm and not head:
        given["speculative_algorithm"] = "NONE"
    elif not algorithm and line.is_whole:
        found.warning(
            "no-algorithm",
            "this line names no algorithm, so SGLang would serve it without the head",
            "the rest of this report is for EAGLE3",
            remedy="add --speculative-algorithm EAGLE3",
        )
    for what in dict.fromkeys(line.unread):
        remedy = "write it out, or set the variable for the check too"
        found.warning("unknown-value", f"{what} is not read", remedy=remedy)
    allowed = line.environment.get(_ALLOWED_PLUGINS)
    is_left_out = allowed and "sgl_eagle3" not in map(str.strip, allowed.split(","))
    if is_left_out or switch(_PLUGIN, line.environment) is False:
        found.warning(
            "plugin-off",
            "this launch has the plugin off, so the server would make no repairs",
            remedy=f"add sgl_eagle3 to {_ALLOWED_PLUGINS}" if is_left_out else f"unset {_PLUGIN}",
        )
    launch = reading.launch(line.environment, **given)
    return LaunchToCheck(target, head, launch, found, reading.ignored)
