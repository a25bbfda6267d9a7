"""A candidate for those settings of a head that leave no trace in its tensors."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.plan import Supplier

_SWITCHES = ("norm_before_residual", "norm_output")


@dataclass(frozen=True)
class Candidate:
    taps: tuple[int, ...]  # in the order of fc's inputs; while searching, in any order of layers
    embedding: Supplier
    norm_before_residual: bool
    norm_output: bool
    rope_theta: float
    rope_scaling: dict[str, Any] | None = field(hash=False)
    sliding_window: int | None
    recommended_window: int | None

    @classmethod
    def of(cls, plan: Plan) -> "Candidate":
        values: dict[str, Any] = vars(plan) | {
            switch: switch in plan.switches for switch in _SWITCHES
        }
        return cls(**{each.name: values[each.name] for each in fields(cls)})

    @property
    def is_servable(self) -> bool:
        return list(self.taps) == sorted(set(self.taps))

    def but(self, **changes: Any) -> "Candidate":
        return replace(self, **changes)

    def applied_to(self, plan: Plan) -> Plan:
        values: dict[str, Any] = vars(self) | {"draft_window": self.recommended_window}
        switches = set(plan.switches) - set(_SWITCHES) | {s for s in _SWITCHES if values.pop(s)}
        return replace(plan, **values, switches=tuple(switches))
