"""Findings on what SGLang does not know. All are warnings: a plugin or a newer SGLang may."""

import difflib
from collections.abc import Iterable

from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.flag_table import VERSIONS, Flag, completions, find_flag, flags_of
from sgl_eagle3.check.options import Option
from sgl_eagle3.errors import sanitized

_OWN_OPTIONS = ("--gpus", "--json", "--sglang-version", "--strict")
_UNLESS = "unless a plugin or another SGLang has it"
_CHOICES_SHOWN = 12


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_key = {_key(each): each for each in known}
    matches = difflib.get_close_matches(_key(word), by_key, n=1, cutoff=cutoff)
    return by_key[matches[0]] if matches else None


def report_unknown_flag(option: Option, version: str, found: Findings) -> None:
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


def report_unknown_value(flag: Flag, value: str, found: Findings) -> None:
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
