"""The YAML file of `--config`, turned into flags as SGLang does it."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.flag_table import flags_of
from sgl_eagle3.errors import UserError, sanitized

CONFIG = "--config"


class FlagError(UserError):
    """Wrong usage, as opposed to a wrong head."""


def take_config(words: Sequence[str]) -> tuple[dict[Any, Any], list[str]]:
    """The settings in the file that `words` name, and the other words."""
    words = list(words)
    if CONFIG not in words:
        return {}, words
    at = words.index(CONFIG)
    if words.count(CONFIG) > 1 or at == len(words) - 1 or words[at + 1].startswith("-"):
        raise FlagError(f"{CONFIG} takes one file, once", f"write {CONFIG} FILE.yaml")
    return _read(Path(os.path.expanduser(words[at + 1]))), words[:at] + words[at + 2 :]


def as_words(settings: dict[Any, Any], version: str, found: Findings) -> Iterator[str]:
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


def _read(path: Path) -> dict[Any, Any]:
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
