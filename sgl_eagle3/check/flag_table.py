"""The flags of each tested SGLang, with ours. test/support/flag_tables.py writes the tables."""

import functools
from dataclasses import dataclass
from pathlib import Path

# A row is a flag's names, then argparse's nargs and the choices, or "removed" and its successors.
# A "!" after nargs marks a flag that SGLang does not take from a --config file.
TABLES = Path(__file__).with_name("flag_tables")
VERSIONS = ("0.5.23", "1.0.1")

ALGORITHM = "--speculative-algorithm"
BACKEND_FLAGS = tuple(
    f"--{role}attention-backend" for role in ("", "prefill-", "decode-", "speculative-draft-")
)


@dataclass(frozen=True)
class Flag:
    name: str
    nargs: str
    choices: tuple[str, ...] = ()
    in_files: bool = True

    @property
    def field(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def is_removed(self) -> bool:
        return self.nargs == "removed"

    def takes(self, count: int) -> bool:
        limits = {"0": count == 0, "1": count == 1, "?": count <= 1, "+": count >= 1}
        return limits.get(self.nargs, True)

    def allows(self, value: str) -> bool:
        value = value.upper() if self.name == ALGORITHM else value
        return not self.choices or value in self.choices


@functools.cache
def flags_of(version: str) -> dict[str, Flag]:
    """By every name and alias."""
    flags: dict[str, Flag] = {}
    for row in (TABLES / f"{version}.txt").read_text().splitlines():
        spellings, nargs, *choices = row.split()
        names = spellings.split(",")
        flag = Flag(names[0], nargs.removesuffix("!"), tuple(choices), not nargs.endswith("!"))
        flags |= dict.fromkeys(names, flag)
    return flags


def completions(name: str, version: str) -> list[str]:
    """What `name` can stand for. As in argparse, it is a flag if there is exactly one."""
    flags = flags_of(version)
    return [name] if name in flags else [each for each in flags if each.startswith(name)]


def find_flag(name: str, *versions: str) -> Flag | None:
    """In the first of `versions` that knows it; by default, in any tested version."""
    for version in versions or VERSIONS:
        if len(names := completions(name, version)) == 1:
            return flags_of(version)[names[0]]
    return None
