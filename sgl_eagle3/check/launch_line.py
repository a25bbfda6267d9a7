"""The check of a launch that is given in words, as `sgl-eagle3 check` runs it."""

import os
from collections.abc import Sequence
from typing import Any

from sgl_eagle3.check.command_line import read_command_line
from sgl_eagle3.check.findings import Report
from sgl_eagle3.check.flag_file import FlagError
from sgl_eagle3.check.flag_table import VERSIONS
from sgl_eagle3.check.flags import HEAD, TARGET, read_flags
from sgl_eagle3.check.gate import check, with_findings
from sgl_eagle3.check.launch import RECOMMENDED_WINDOW, STEERING, TREE_WINDOW
from sgl_eagle3.variables import is_off

_PLUGIN = "SGL_EAGLE3"
_HONOURED = (
    *(_PLUGIN, TREE_WINDOW, RECOMMENDED_WINDOW, *STEERING.values()),
    *("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE"),
)


def check_line(
    words: Sequence[str], gpus: tuple[str, ...], version: str | None
) -> tuple[Report, list[str]]:
    """The report, and the flags that do not bear on it. Sets the line's variables."""
    line = read_command_line(words)
    for name, value in line.variables.items():
        if name in _HONOURED and not value.startswith(("$", "<")):  # unset, or a placeholder
            os.environ[name] = value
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
    if _PLUGIN in line.variables and is_off(_PLUGIN):
        found.warning(
            "plugin-off",
            "this line turns the plugin off, so the server would make no repairs",
            remedy=f"leave out {_PLUGIN}",
        )
    launch = reading.launch(**given)
    return with_findings(check(target, head, launch), found, launch), reading.ignored
