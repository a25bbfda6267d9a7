"""The YAML file of `--config`, turned into flags as SGLang does it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sgl_eagle3.check.flag_table import VERSIONS, flags_of
from sgl_eagle3.errors import UserError, shown

CONFIG = "--config"


class FlagError(UserError):
    """Wrong usage, as opposed to a wrong head."""


def merge_config(words: Sequence[str]) -> list[str]:
    """The file's flags come first, so that those on the line win."""
    words = list(words)
    if CONFIG not in words:
        return words
    at = words.index(CONFIG)
    if words.count(CONFIG) > 1 or at == len(words) - 1 or words[at + 1].startswith("-"):
        raise FlagError(f"{CONFIG} takes one file, once", f"write {CONFIG} FILE.yaml")
    settings = _read(Path(words[at + 1]).expanduser())
    from_file = [word for key, value in settings.items() for word in _words(f"--{key}", value)]
    return [*from_file, *words[:at], *words[at + 2 :]]


def _read(path: Path) -> dict[Any, Any]:
    import yaml

    name = f"{CONFIG} {shown(path)}"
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


def _words(name: str, value: object) -> Iterator[str]:
    if isinstance(value, bool) and _is_switch(name):
        yield from [name] * value
    elif isinstance(value, bool | dict):
        yield from (name, json.dumps(value, default=str, skipkeys=True))
    elif not isinstance(value, list):
        yield from (name, str(value))
    elif value:
        yield from (name, *map(str, value))


def _is_switch(name: str) -> bool:
    flags = (flags_of(version).get(name.replace("_", "-")) for version in VERSIONS)
    return any(flag and flag.nargs == "0" and not _has_negation(flag.name) for flag in flags)


def _has_negation(name: str) -> bool:
    """SGLang takes no such pair of switches from a file."""
    return any(name.replace("--", "--no-", 1) in flags_of(version) for version in VERSIONS)
