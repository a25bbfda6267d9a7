"""The head under examination, as its files declare it."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from sgl_eagle3.check import Launch, Plan, check
from sgl_eagle3.check.planner import make_plan
from sgl_eagle3.check.vocabulary import EMBEDDING
from sgl_eagle3.checkpoint.config import Rope, rope_for_a_head
from sgl_eagle3.checkpoint.convert import convert
from sgl_eagle3.checkpoint.dialects import TapIds
from sgl_eagle3.checkpoint.head import HeadSpec, Kind, read_head
from sgl_eagle3.checkpoint.source import CONFIG, Folder, read_json
from sgl_eagle3.checkpoint.target import TargetSpec, read_target, text_config
from sgl_eagle3.errors import UserError, sanitized
from sgl_eagle3.findings import Findings
from sgl_eagle3.model.drafter import TargetWeights, load_drafter, load_tensor
from sgl_eagle3.probe.scoring import Candidate, Scorer
from sgl_eagle3.probe.search import USUAL_THETAS, Options

_TAPS_UNKNOWN = {"tap-count", "tap-range"}


@dataclass(frozen=True)
class Subject:
    folder: Path  # the target's
    target: TargetSpec
    head: HeadSpec
    plan: Plan
    is_servable: bool  # else the Plan's taps are only where the search starts

    @classmethod
    def read(cls, target_folder: Path, head_folder: Path) -> "Subject":
        report = check(str(target_folder), str(head_folder))
        findings = report.findings
        errors = {finding.code for finding in findings if finding.level == "error"}
        if report.plan or (errors and errors <= _TAPS_UNKNOWN):
            target, head = read_target(Folder(target_folder)), read_head(Folder(head_folder))
            if report.plan and report.plan.quantization:
                raise UserError(
                    f"{sanitized(head_folder)} is quantized", "probe the unquantized head"
                )
            if head.claims.blank:
                raise UserError(
                    f"{sanitized(head_folder)} is blank, so no setting would make it draft well",
                    "serve it and run `sgl-eagle3 learn`, or give it to `sgl-eagle3 train --from`",
                )
            if head.kind is Kind.EAGLE3_MLA:
                raise UserError(
                    f"{sanitized(head_folder)} has latent attention (MLA), which probe cannot run",
                    "measure its accept length in a server, with `sgl-eagle3 bench`",
                )
            found = Findings()
            if plan := report.plan or make_plan(
                _with_any_taps(head, target), target, Launch(), found
            ):
                return cls(target_folder, target, head, plan, is_servable=bool(report.plan))
            findings = tuple(found)
        lines = [f"{sanitized(head_folder)} cannot be measured on this target:"]
        raise UserError(
            "\n".join(lines + [finding.render() for finding in findings]),
            "see the findings above, which no other setting would cure",
        )

    @property
    def options(self) -> Options:
        plan, rope = self.plan, self._targets_rope()
        embeddings = ["head"] * (EMBEDDING in self.head.tensors)
        embeddings += ["target"] * (plan.hidden_size == plan.target_hidden_size)
        scalings = [None, plan.rope_scaling, rope.scaling]
        return Options(
            last_boundary=plan.target_layers,
            embeddings=embeddings,
            thetas=sorted({*USUAL_THETAS, plan.rope_theta, rope.theta}),
            scalings=[each for at, each in enumerate(scalings) if each not in scalings[:at]],
        )

    def scorer(self, device: torch.device) -> Scorer:
        weights = TargetWeights.load(self.folder)
        embeddings = {"target": weights.embedding}
        if stored := self.head.tensors.get(EMBEDDING):
            embeddings["head"] = load_tensor(self.head.source, stored)
        return Scorer(load_drafter(self.plan, self.head, weights).to(device), embeddings)

    def write(self, candidate: Candidate, out: Path) -> Plan:
        plan = replace(candidate.applied_to(self.plan), vocab_size=self.target.vocab_size)
        if candidate.embedding == "head":
            stored = self.head.tensors[EMBEDDING]
            unused = tuple(name for name in plan.unused_tensors if name != stored.name)
            plan = replace(plan, vocab_size=stored.shape[0], unused_tensors=unused)
        convert(plan, self.head, self.target, out, "plugin")
        return plan

    def _targets_rope(self) -> Rope:
        return rope_for_a_head(text_config(read_json(Folder(self.folder), CONFIG)))


def _with_any_taps(head: HeadSpec, target: TargetSpec) -> HeadSpec:
    """As many as `fc` takes, evenly spread."""
    _, inputs = head.matrix("fc") or (0, 0)
    count = inputs // target.hidden_size
    ids = tuple(target.layers * (2 * place + 1) // (2 * count) for place in range(count))
    guess = TapIds("the first guess", ids, "inputs", read_by_stock=True)
    return replace(head, claims=replace(head.claims, tap_ids=(guess,)))
