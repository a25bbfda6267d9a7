"""What is known about the draft. It rides on ServerArgs from the launcher to every rank."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sgl_eagle3.check import Finding, Launch, Plan
from sgl_eagle3_srt.compat import tier

Mode = Literal["graph", "eager", "plain"]


@dataclass
class Status:
    plan: Plan | None  # None when the head is unusable, or is SGLang's to judge
    findings: list[Finding]
    stops_on_fault: bool
    plain: bool = False
    lookup: bool = False
    governor: bool = False
    cap_without_governor: int | None = None  # on running requests, if we have raised it
    batches_by_size: Mapping[Any, int] = field(default_factory=dict)
    fast_path_steps: int = 0
    graphs: dict[str, bool] = field(default_factory=dict)  # whether each runner has captured
    launch: Launch | None = None  # as it was checked
    target_updates: int = 0
    is_target_on_disk: bool = True  # whether its path still holds the served weights
    sections: list[Callable[[], dict[str, Any]]] = field(default_factory=list)  # of other tiers

    @property
    def mode(self) -> Mode:
        if self.plain:
            return "plain"
        return "graph" if self.graphs and all(self.graphs.values()) else "eager"

    def go_plain(self) -> None:
        self.plain, self.plan, self.graphs = True, None, {}
        self.lookup = self.governor = False

    def add(self, findings: Iterable[Finding]) -> list[Finding]:
        """Returns those that are new."""
        news = [each for each in findings if each not in self.findings]
        self.findings += news
        return news

    def withdraw(self, code: str) -> None:
        self.findings = [each for each in self.findings if each.code != code]

    def to_json(self) -> dict[str, Any]:
        return {
            "mode": self.mode,
            "graphs": self.graphs,
            "lookup": self.lookup,
            "governor": self.governor,
            "gears": [
                {"steps": steps, "draft_tokens": nodes, "batches": count}
                for (steps, nodes), count in sorted(self.batches_by_size.items())
            ],
            "direct_steps": self.fast_path_steps,
            "tiers": tier.states,
            "plan": self.plan.to_json() if self.plan else None,
            "findings": [finding.to_json() for finding in self.findings],
            **{key: value for section in self.sections for key, value in section().items()},
        }


def no_speculation(server_args: Any) -> dict[str, Any]:
    """Every --speculative-* flag at its default, since SGLang refuses some without an algorithm."""
    from sglang.srt.arg_groups.arg_utils import record_fields  # a seam of the launch tier

    fields = record_fields(type(server_args))
    return {each.name: each.default for each in fields if each.name.startswith("speculative_")}


def attach(server_args: Any, status: Status | None) -> None:
    server_args._eagle3_status = status


def status_of(server_args: Any) -> Status | None:
    """None for a launch that is none of our business."""
    return getattr(server_args, "_eagle3_status", None)


def plan_of(server_args: Any) -> Plan | None:
    status = status_of(server_args)
    return status.plan if status else None
