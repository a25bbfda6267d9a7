"""What is known about the draft. It rides on ServerArgs from the launcher to every rank."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sgl_eagle3.check import Finding, Plan
from sgl_eagle3_srt.compat import tier

Mode = Literal["graph", "eager", "plain"]

# The server arguments that turn speculation off.
NO_SPECULATION = {
    "speculative_algorithm": None,
    "speculative_draft_model_path": None,
    "speculative_num_steps": None,
    "speculative_eagle_topk": None,
    "speculative_num_draft_tokens": None,
    "speculative_adaptive": False,
    "speculative_use_rejection_sampling": False,
    "speculative_draft_window_size": None,
    "speculative_draft_sink_size": None,
    "speculative_draft_attention_backend": None,
}


@dataclass
class Status:
    plan: Plan | None  # None when the head is unusable, or is SGLang's to judge
    findings: list[Finding]
    stops_on_fault: bool
    plain: bool = False
    lookup: bool = False
    governor: bool = False
    batches_by_size: Mapping[Any, int] = field(default_factory=dict)
    fast_path_steps: int = 0
    graphs: dict[str, bool] = field(default_factory=dict)  # whether each runner has captured

    @property
    def mode(self) -> Mode:
        if self.plain:
            return "plain"
        return "graph" if self.graphs and all(self.graphs.values()) else "eager"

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
        }


def attach(server_args: Any, status: Status) -> None:
    server_args._eagle3_status = status


def status_of(server_args: Any) -> Status | None:
    """None for a launch that is none of our business."""
    return getattr(server_args, "_eagle3_status", None)


def plan_of(server_args: Any) -> Plan | None:
    status = status_of(server_args)
    return status.plan if status else None
