"""What the check, a server or a command has found: a code, the facts and a remedy."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from sgl_eagle3.errors import printable

Level = Literal["error", "repaired", "warning"]

USE_ANOTHER_HEAD = "use a head trained for this target, or make one with `sgl-eagle3 train`"
EXPORT_AGAIN = "export the head again with all its weights, from one training run"
CONVERT = "none needed here; `sgl-eagle3 convert` writes a corrected copy for other engines"
MEASURE = "run `sgl-eagle3 probe TARGET HEAD`, which measures the other readings too"


@dataclass(frozen=True)
class Finding:
    """`message` is a headline, then one fact a line."""

    code: str
    level: Level
    message: str
    remedy: str

    def render(self) -> str:
        headline, *facts = self.message.split("\n")
        lines = [f"{self.level}[{self.code}]: {headline}", *facts, f"remedy: {self.remedy}"]
        return printable("\n  ".join(lines))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


class Refusal(Exception):
    """A server has not done what it was asked, and these findings say why."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings

    def __str__(self) -> str:
        return "\n".join(finding.render() for finding in self.findings)


def refusal(message: str, remedy: str) -> Refusal:
    return Refusal(Finding("refused", "error", message, remedy))


class Findings(list[Finding]):
    """What the rules write to. A rule reports and carries on, so that the user sees all at once."""

    def error(self, code: str, *lines: str, remedy: str) -> None:
        self.append(Finding(code, "error", "\n".join(lines), remedy))

    def repaired(self, code: str, *lines: str, remedy: str = CONVERT) -> None:
        self.append(Finding(code, "repaired", "\n".join(lines), remedy))

    def warning(self, code: str, *lines: str, remedy: str) -> None:
        self.append(Finding(code, "warning", "\n".join(lines), remedy))

    @property
    def fatal(self) -> bool:
        return any(finding.level == "error" for finding in self)
