"""The check of a launch that is given in words, as `sgl-eagle3 check` runs it."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from sgl_eagle3.check.command_line import CommandLine, read_command_line
from sgl_eagle3.check.findings import Report
from sgl_eagle3.check.flag_file import CONFIG, FlagError
from sgl_eagle3.check.flag_table import VERSIONS, find_flag
from sgl_eagle3.check.flags import HEAD, TARGET, read_flags
from sgl_eagle3.check.gate import check, with_findings
from sgl_eagle3.check.launch import VARIABLES, Launch
from sgl_eagle3.check.options import options_of
from sgl_eagle3.check.shell import not_read, unknowns
from sgl_eagle3.variables import switch

_PLUGIN = "SGL_EAGLE3"
_OF_THE_HUB = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "SGLANG_USE_MODELSCOPE")


def check_line(
    words: Sequence[str], gpus: tuple[str, ...], version: str | None
) -> tuple[Report, list[str]]:
    """The report, and the flags that do not bear on it. Sets the line's variables for the Hub."""
    line = read_command_line(words)
    for name in _OF_THE_HUB:
        if name in line.environment and not unknowns([line.environment[name]]):
            os.environ[name] = line.environment[name]
    _vet_unknowns(line)
    folder = line.environment.get("PWD", "")
    if not os.path.isdir(folder):
        folder = os.curdir
        if any(os.path.exists(word) and not os.path.isabs(word) for word in line.flags):
            line.unread.append("the folder of `cd`, in which relative paths begin,")
    elif not os.path.samefile(folder, os.curdir):
        line.models = [os.path.abspath(m) if os.path.exists(m) else m for m in line.models]
    with contextlib.chdir(folder):
        return _check(line, gpus, version)


def _vet_unknowns(line: CommandLine) -> None:
    """No report rests on an unknown. One that is only an ignored flag's value leaves a warning."""
    for name in (_PLUGIN, *VARIABLES):
        if what := unknowns([line.environment.get(name, "")]):
            raise not_read(f"{what[0]}, which decides {name},")
    needed = {*Launch.__dataclass_fields__, *(TARGET, HEAD)[len(line.models) :]}
    for option in options_of(line.flags):
        if what := unknowns([option.name, *option.values]):
            flag = find_flag(option.name) if option.name else None
            is_plain = flag and flag.takes(len(option.values)) and not flag.choices
            if not (flag and is_plain) or flag.field in needed or flag.name == CONFIG:
                raise not_read(what[0])
            line.unread += what
    if what := unknowns(line.models):
        raise not_read(what[0])


def _check(
    line: CommandLine, gpus: tuple[str, ...], version: str | None
) -> tuple[Report, list[str]]:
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
    if switch(_PLUGIN, line.environment) is False:
        found.warning(
            "plugin-off",
            "this launch has the plugin off, so the server would make no repairs",
            remedy=f"leave out {_PLUGIN}",
        )
    launch = reading.launch(line.environment, **given)
    return with_findings(check(target, head, launch), found, launch), reading.ignored
