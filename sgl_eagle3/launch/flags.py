"""Reads a Launch from SGLang's flags and its --config file, as SGLang's own parser would."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from decimal import Decimal
from pathlib import Path
from typing import Any

from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import Findings
from sgl_eagle3.launch.options import (
    ALGORITHM,
    BACKEND_FLAGS,
    VERSIONS,
    Flag,
    FlagError,
    Option,
    completions,
    find_flag,
    flags_of,
    options_of,
)
from sgl_eagle3.launch.settings import Launch, environment_fields

TARGET, HEAD = "model_path", "speculative_draft_model_path"
_TYPES = {each.name: each.type for each in fields(Launch)} | {TARGET: str, HEAD: str}
_MAY_BE_ZERO = {"speculative_num_steps", "speculative_draft_sink_size"}
_MAY_BE_ZERO |= {each.name for each in fields(Launch) if each.default == 0}
_UNITS = {"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_COUNT = re.compile(r"\+?(\d{1,10}(?:\.\d{1,9}(?=[kMG]$))?)(k|M|G|Ki|Mi|Gi|)")
_AS_SGLANG = "write the flag as sglang.launch_server takes it"

CONFIG = "--config"

_OWN_OPTIONS = ("--gpus", "--json", "--sglang-version", "--strict")
_UNLESS = "unless a plugin or another SGLang has it"
_CHOICES_SHOWN = 12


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


def parse_launch_flags(flags: Sequence[str]) -> Launch:
    return read_flags(flags).launch()


def read_flags(words: Sequence[str], versions: Sequence[str] = VERSIONS) -> ParsedFlags:
    """By the oldest of `versions` that objects least."""
    settings, words = take_config(words)
    readings = (_read_as(settings, words, version) for version in versions)
    return min(readings, key=lambda reading: len(reading.findings))


def _read_as(settings: dict[Any, Any], words: list[str], version: str) -> ParsedFlags:
    reading = ParsedFlags()
    # The file's flags come first, so that those on the line win.
    for option in options_of([*as_words(settings, version, reading.findings), *words]):
        flag = find_flag(option.name, version) if option.name else Flag("", "0")
        if flag is None or flag.is_removed:
            _report_unknown_flag(option, version, reading.findings)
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
                _report_unknown_value(flag, value, found)


def _value(flag: Flag, option: Option) -> Any:
    kind = _TYPES.get(flag.field)
    if kind is bool:
        return True
    if kind == list[str] | None:
        return option.values
    if kind == list[int] | None:
        return [_count(flag, text) for text in option.values]
    if not option.values:
        raise FlagError(f"{flag.name} needs a value", _AS_SGLANG)
    text = option.values[0]
    if kind in (int, int | None):
        return _count(flag, text)
    if kind in (float, float | None):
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
    least = 0 if flag.field in _MAY_BE_ZERO else 1
    match = _COUNT.fullmatch(text.strip().replace("_", ""))
    if match and (count := int(Decimal(match[1]) * _UNITS.get(match[2], 1))) >= least:
        return count
    remedy = "write it as 32768, 32Ki or 25.6k" if flag.field == "context_length" else _AS_SGLANG
    raise FlagError(
        f"{flag.name}: '{sanitized(text)}' is not a whole number of {least} or more", remedy
    )


def take_config(words: Sequence[str]) -> tuple[dict[Any, Any], list[str]]:
    """The settings in the file that `words` name, and the other words."""
    words = list(words)
    if CONFIG not in words:
        return {}, words
    at = words.index(CONFIG)
    if words.count(CONFIG) > 1 or at == len(words) - 1 or words[at + 1].startswith("-"):
        raise FlagError(f"{CONFIG} takes one file, once", f"write {CONFIG} FILE.yaml")
    return _read_config(Path(os.path.expanduser(words[at + 1]))), words[:at] + words[at + 2 :]


def as_words(settings: dict[Any, Any], version: str, found: Findings) -> Iterator[str]:
    """A file's settings as flags, as SGLang spells them out."""
    for key, value in settings.items():
        name = f"--{key}"
        flag = flags_of(version).get(name.replace("_", "-"))
        if flag and (not flag.in_files or (flag.is_removed and not value)):
            found.warning(
                "flag-usage",
                f"SGLang {version} does not take {flag.name} from a file",
                "it would refuse this launch",
                remedy="leave it out" if flag.is_removed else "move it to the command line",
            )
        if isinstance(value, bool) and flag and (flag.nargs == "0" or flag.is_removed):
            yield from [name] * value
        elif isinstance(value, bool | dict):
            yield from (name, json.dumps(value, default=str, skipkeys=True))
        elif not isinstance(value, list):
            yield from (name, str(value))
        elif value:
            yield from (name, *map(str, value))


def _read_config(path: Path) -> dict[Any, Any]:
    import yaml

    name = f"{CONFIG} {sanitized(path)}"
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise FlagError(f"SGLang will not read {name}", "end the file's name in .yaml or .yml")
    try:
        settings = yaml.safe_load(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise FlagError(f"cannot read {name}: {error.strerror}", "correct the path") from None
    except UnicodeDecodeError:
        raise FlagError(f"{name} is not UTF-8 text", "save it as UTF-8") from None
    except (yaml.YAMLError, ValueError, LookupError, RecursionError) as error:
        # PyYAML's own message quotes the file, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        remedy = "write one `flag: value` a line, without tabs, and quote values that hold symbols"
        raise FlagError(f"{name} is not valid YAML{where}", remedy) from None
    if not isinstance(settings, dict | None):
        raise FlagError(f"{name} holds no mapping", "write one flag a line, such as `tp-size: 8`")
    return settings or {}


def misspelt_choices(launch: Launch) -> Findings:
    """For a Launch that may not have been read from flags."""
    found = Findings()
    for name in (ALGORITHM, *BACKEND_FLAGS):
        flags = [flags_of(version)[name] for version in VERSIONS]
        value = getattr(launch, flags[0].field)
        if value and not any(flag.allows(value) for flag in flags):
            _report_unknown_value(flags[0], value, found)
    return found


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_key = {_key(each): each for each in known}
    matches = difflib.get_close_matches(_key(word), by_key, n=1, cutoff=cutoff)
    return by_key[matches[0]] if matches else None


def _report_unknown_flag(option: Option, version: str, found: Findings) -> None:
    """Only a warning, since a plugin or a newer SGLang may know it."""
    label, flag = option.label, find_flag(option.name, version)
    headline = f"SGLang {version} has no flag {label}"
    candidates = completions(option.name, version)
    if flag and flag.is_removed:
        remedy = f"use {' '.join(flag.choices)}" if flag.choices else "leave it out"
    elif candidates:
        headline = f"SGLang {version} has several flags that begin with {label}"
        # An old line's --speculative-draft is the shortest of them, and so are most others.
        remedy = f"write one out, such as {' or '.join(sorted(candidates, key=len)[:2])}"
    elif other := next((each for each in VERSIONS if find_flag(option.name, each)), None):
        remedy = f"leave it out, or launch with SGLang {other}"
    elif meant := _meant(option.name, version):
        remedy = f"did you mean {meant}?"
    else:
        remedy = f"leave it out, {_UNLESS}"
    found.warning("unknown-flag", headline, "it would refuse this launch", remedy=remedy)


def _report_unknown_value(flag: Flag, value: str, found: Findings) -> None:
    if meant := nearest(value, flag.choices):
        remedy = f"did you mean {meant}?"
    elif len(flag.choices) <= _CHOICES_SHOWN:
        remedy = f"use one of {', '.join(flag.choices)}, {_UNLESS}"
    else:
        remedy = f"use a value that `sglang serve --help` lists, {_UNLESS}"
    found.warning("unknown-value", f"SGLang has no {flag.name} {sanitized(value)}", remedy=remedy)


def _meant(name: str, version: str) -> str | None:
    if flag := find_flag(f"--{_key(name)}", version):  # such as -tp and --tp_size
        return flag.name
    current = (each for each, flag in flags_of(version).items() if not flag.is_removed)
    return nearest(name, (*current, *_OWN_OPTIONS), cutoff=0.7)


def _key(word: str) -> str:
    return word.lower().replace("_", "-").lstrip("-")
