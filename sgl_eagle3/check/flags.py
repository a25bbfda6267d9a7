"""Read a Launch from `launch_server`'s flags, as SGLang's own parser would."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Any

from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.flag_file import CONFIG, FlagError, as_words, take_config
from sgl_eagle3.check.flag_table import VERSIONS, Flag, find_flag
from sgl_eagle3.check.launch import Launch, environment_fields
from sgl_eagle3.check.options import Option, options_of
from sgl_eagle3.check.spelling import nearest, report_unknown_flag, report_unknown_value
from sgl_eagle3.errors import sanitized

TARGET, HEAD = "model_path", "speculative_draft_model_path"
_TYPES = {each.name: each.type for each in fields(Launch)} | {TARGET: str, HEAD: str}
_UNITS = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_COUNT = re.compile(r"\+?(\d{1,10}(?:\.\d{1,9}(?=[kMG]$))?)(k|M|G|Ki|Mi|Gi|)")
_AS_SGLANG = "write the flag as sglang.launch_server takes it"


@dataclass
class ParsedFlags:
    """What one version of SGLang makes of a launch's flags."""

    values: dict[str, Any] = field(default_factory=dict)  # by the names of ServerArgs
    ignored: list[str] = field(default_factory=list)  # names only, since a value may be a key
    findings: Findings = field(default_factory=Findings)

    def launch(self, environment: Mapping[str, str] | None = None, **given: Any) -> Launch:
        """`environment` holds the variables that the server would see; by default, ours."""
        environment = os.environ if environment is None else environment
        values = {name: each for name, each in self.values.items() if name not in (TARGET, HEAD)}
        return Launch(**environment_fields(environment, values.get("device")) | values | given)


def parse_launch_flags(flags: Sequence[str], gpus: tuple[str, ...] = ()) -> Launch:
    return read_flags(flags).launch(gpus=gpus)


def read_flags(words: Sequence[str], versions: Sequence[str] = VERSIONS) -> ParsedFlags:
    """By the oldest of `versions` that objects least."""
    settings, words = take_config(words)
    readings = (_read(settings, words, version) for version in versions)
    return min(readings, key=lambda reading: len(reading.findings))


def _read(settings: dict[Any, Any], words: list[str], version: str) -> ParsedFlags:
    reading = ParsedFlags()
    # The file's flags come first, so that those on the line win.
    for option in options_of([*as_words(settings, version, reading.findings), *words]):
        flag = find_flag(option.name, version) if option.name else Flag("", "0")
        if flag is None or flag.is_removed:
            report_unknown_flag(option, version, reading.findings)
            flag = find_flag(option.name)  # the user's own SGLang may lie between the two
        else:
            _vet(flag, option, reading.findings)
        if flag and flag.field in _TYPES:
            reading.values[flag.field] = _value(flag, option)
        elif flag and flag.name.startswith("--eagle3-"):
            _value(flag, option)
        elif option.name:
            reading.ignored.append(option.label)
    return reading


def _vet(flag: Flag, option: Option, found: Findings) -> None:
    if flag.name == CONFIG:
        found.warning(
            "flag-usage",
            f"SGLang reads a file only after {CONFIG}, written out and followed by a space",
            "it would start without that file's flags, which are not checked either",
            remedy=f"write {CONFIG} FILE.yaml, on the command line",
        )
    elif not flag.takes(len(option.values)):
        # The words themselves stay unsaid: one may be a key that has lost its flag.
        place = f"after {option.label}" if option.name else "before the first flag"
        fault = "a word too many" if option.values else "no value"
        headline = f"there is {fault} {place}"
        found.warning("flag-usage", headline, "SGLang would refuse this launch", remedy=_AS_SGLANG)
    else:
        for value in option.values:
            if not flag.allows(value):
                report_unknown_value(flag, value, found)


def _value(flag: Flag, option: Option) -> Any:
    kind = _TYPES.get(flag.field)
    if kind is bool:
        return True
    if kind == list[str] | None:
        return option.values
    if not option.values:
        raise FlagError(f"{flag.name} needs a value", _AS_SGLANG)
    text = option.values[0]
    if kind in (int, int | None):
        return _count(flag, text)
    if kind is float:
        return _number(flag, text)
    # Other choices grow with SGLang's versions and plugins.
    if (flag.field == "dtype" or flag.name.startswith("--eagle3-")) and not flag.allows(text):
        meant = nearest(text, flag.choices)
        remedy = f"did you mean {meant}?" if meant else f"use one of {', '.join(flag.choices)}"
        raise FlagError(f"{flag.name} cannot be {sanitized(text)}", remedy)
    return None if text == "none" and text in flag.choices else text


def _number(flag: Flag, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise FlagError(f"{flag.name}: '{sanitized(text)}' is not a number", _AS_SGLANG) from None


def _count(flag: Flag, text: str) -> int:
    least = 0 if flag.field in ("speculative_num_steps", "speculative_draft_sink_size") else 1
    match = _COUNT.fullmatch(text.strip().replace("_", ""))
    if match and (count := int(Decimal(match[1]) * _UNITS.get(match[2], 1))) >= least:
        return count
    remedy = "write it as 32768, 32Ki or 25.6k" if flag.field == "context_length" else _AS_SGLANG
    raise FlagError(
        f"{flag.name}: '{sanitized(text)}' is not a whole number of {least} or more", remedy
    )
