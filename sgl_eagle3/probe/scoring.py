"""How well a head drafts recorded texts, under any candidate for its settings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.plan import Supplier
from sgl_eagle3.devices import matmul_dtype, mixed_precision
from sgl_eagle3.model import Head, acceptance
from sgl_eagle3.model.drafter import Drafter, Step
from sgl_eagle3.model.head import rotary_embedding
from sgl_eagle3.probe.texts import Text
from sgl_eagle3.samples import Sample, passes, states_of

_SWITCHES = ("norm_before_residual", "norm_output")

_BLOCK_TOKENS = 32  # neighbours are alike, so only such blocks count as independent


@dataclass(frozen=True)
class Candidate:
    """Those settings of a head that leave no trace in its tensors."""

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


@dataclass(frozen=True)
class Score:
    """For each drafted token: minus the logarithm of the true token's rank, over the steps.

    Unlike acceptance, this still climbs where nothing is accepted. Unlike a likelihood, it gains
    nothing from a candidate that only flattens the logits.
    """

    values: Tensor

    @property
    def mean(self) -> float:
        return float(self.values.mean())

    def lead_over(self, other: "Score") -> float:
        """In standard errors."""
        blocks = (self.values - other.values).split(_BLOCK_TOKENS)
        gains = torch.stack([block.sum() for block in blocks])
        return float((gains.mean() / gains.std() * len(gains) ** 0.5).nan_to_num())


class Scorer:
    def __init__(self, drafter: Drafter, embeddings: Mapping[str, Tensor]) -> None:
        device = drafter.lm_head.device
        self._plan, self._weights = drafter.head.plan, drafter.head.state_dict()
        self._embeddings = {name: table.to(device) for name, table in embeddings.items()}
        self._lm_head, self._ids = drafter.lm_head.to(matmul_dtype(device)), drafter.target_ids
        self._sorted_ids, self._order = self._ids.sort()

    def rounds(self, candidate: Candidate, texts: Sequence[Text], steps: int) -> acceptance.Rounds:
        samples = (text.tapped(candidate.taps) for text in texts)
        return acceptance.rounds(self._drafter(candidate), samples, steps)

    def accepted(self, candidate: Candidate, sample: Sample, steps: int) -> list[int]:
        """`sample` holds the states at the candidate's taps."""
        return self._drafter(candidate).accepted([sample], steps)[0]

    @torch.no_grad()
    def score(
        self, candidate: Candidate, texts: Sequence[Text], steps: int, scrambled: bool = False
    ) -> Score:
        """With `scrambled`, each token gets the target's states of another."""
        drafter, samples = self._drafter(candidate), (text.tapped(candidate.taps) for text in texts)
        with mixed_precision(self._lm_head.device):
            parts = [
                sum(
                    -self._ranks(drafter, step).log() * step.real
                    for step in drafter.unroll(some, steps)
                )
                for some in passes(_scramble(samples) if scrambled else samples)
            ]
        return Score(torch.cat(parts).cpu() / steps)

    def _ranks(self, drafter: Drafter, step: Step) -> Tensor:
        """From 1. A tie, a NaN and a token that the head cannot draft all count against it."""
        ranks = []
        for logits, token in drafter.logits(step):
            rows = torch.searchsorted(self._sorted_ids, token).clamp(max=len(self._ids) - 1)
            rows = self._order[rows]
            beaten = (logits < logits.gather(1, rows[:, None])).sum(1, dtype=torch.int32)
            ranks.append(len(self._ids) - beaten * (self._ids[rows] == token))
        return torch.cat(ranks).float()

    def _drafter(self, candidate: Candidate) -> Drafter:
        # Only the number of taps matters to the head.
        plan = candidate.but(taps=self._plan.taps).applied_to(self._plan)
        with torch.device("meta"):
            head = Head(plan)
        head.load_state_dict(self._weights, assign=True)
        head.rope = rotary_embedding(plan).to(self._lm_head.device)
        return Drafter(head, self._embeddings[candidate.embedding], self._lm_head, self._ids)


def _scramble(samples: Iterator[Sample]) -> Iterator[Sample]:
    generator = torch.Generator().manual_seed(0)
    for sample in samples:
        states = states_of(sample)
        # A text's first state is an outlier that heads rely on, and stays.
        others = 1 + torch.randperm(len(states) - 1, generator=generator)
        yield replace(sample, states=torch.cat([states[:1], states[others]]))
