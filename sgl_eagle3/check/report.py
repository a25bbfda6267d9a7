"""The result of a check: its findings, its Plan and what it leaves unjudged, as data or words."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from sgl_eagle3.check.backends import phases
from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.errors import printable, sanitized
from sgl_eagle3.findings import Finding
from sgl_eagle3.launch.settings import Launch

Verdict = Literal["ok", "repaired", "unusable"]
# The part of the launch that a finding leaves unjudged.
_LEAVES = dict.fromkeys(("not-checked", "check-failed", "hub-unreachable"), "head") | dict.fromkeys(
    ("unknown-flag", "unknown-value", "flag-usage"), "flags"
)

_VERDICTS = {
    "ok": "ok: this head fits this target",
    "repaired": "repaired: this head fits this target, with the repairs above",
    "unusable": "unusable: this head cannot serve this launch",
}
_NOT_JUDGED = "unchecked: nothing found here stands in the way; SGLang decides the rest"


@dataclass(frozen=True)
class Skipped:
    """Something that the verdict does not cover."""

    part: str  # head, backends or flags
    reason: str


@dataclass(frozen=True)
class Report:
    """`plan` is None when the head is unusable, or when the launch is left to SGLang."""

    findings: tuple[Finding, ...] = ()
    plan: Plan | None = None
    skipped: tuple[Skipped, ...] = field(default=(), compare=False)  # follows from the launch

    @property
    def verdict(self) -> Verdict:
        levels = {finding.level for finding in self.findings}
        return "unusable" if "error" in levels else "repaired" if "repaired" in levels else "ok"

    @property
    def passes_strictly(self) -> bool:
        """Everything was checked, and at most repairs were needed."""
        return not self.skipped and all(each.level == "repaired" for each in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "findings": [finding.to_json() for finding in self.findings],
            "plan": self.plan.to_json() if self.plan else None,
            "skipped": [asdict(each) for each in self.skipped],
        }


def with_findings(report: Report, first: Sequence[Finding], launch: Launch) -> Report:
    """`report` behind the findings on its flags, with all that is left unjudged."""
    new = dict.fromkeys(finding for finding in first if finding not in report.findings)
    report = replace(report, findings=(*new, *report.findings))
    return replace(report, skipped=tuple(_skipped(report, launch)))


def _skipped(report: Report, launch: Launch) -> Iterator[Skipped]:
    parts = {_LEAVES.get(finding.code) for finding in report.findings}
    for finding in report.findings:
        if part := _LEAVES.get(finding.code):
            headline, *facts = finding.message.split("\n")
            yield Skipped(part, facts[0] if facts and part == "head" else headline)
    if report.plan is None:
        if report.verdict != "unusable" and "head" not in parts:
            algorithm = sanitized(launch.algorithm)
            yield Skipped("head", f"the algorithm is {algorithm}, and only EAGLE3 is checked")
    elif launch.device not in (None, "cuda", "cpu"):
        yield Skipped("backends", f"the check knows no backends for {sanitized(launch.device)}")
    elif launch.device != "cpu" and not launch.gpus:
        yield Skipped("backends", "the GPUs are unknown; name them, as in --gpus H100")
    elif launch.device != "cpu" and not all(phases(report.plan)):
        yield Skipped("backends", "SGLang chooses this target's attention by rules of its own")


def render_report(report: Report) -> str:
    parts = [finding.render() for finding in report.findings]
    if report.plan:
        parts.append(render_plan(report.plan))
    if report.skipped:
        lines = (f"not checked ({each.part}): {each.reason}" for each in report.skipped)
        parts.append(printable("\n".join(lines)))
    left_alone = report.verdict == "ok" and report.plan is None
    return "\n\n".join([*parts, _NOT_JUDGED if left_alone else _VERDICTS[report.verdict]])


def render_plan(plan: Plan) -> str:
    origin = "from the config" if plan.taps_from == "config" else "the default, by guess"
    taps = f"inputs of layers {list(plan.taps)} of {plan.target_layers} ({origin})"
    layers = f"{plan.layers} layer{'s' if plan.layers > 1 else ''}"
    cache = f"{plan.kv_heads} KV heads of {plan.head_dim}"
    if plan.mla:
        cache = f"a latent cache (MLA) of {plan.mla.cached_width}"
    rows = {
        "head": f"{plan.dialect}, {layers}, {plan.hidden_size} wide, "
        f"{plan.heads} heads and {cache}",
        "taps": f"{taps}, {plan.fc_in} wide" if plan.taps else "none; the target's final state",
        "vocabulary": f"{plan.draft_vocab_size} of {plan.vocab_size} tokens; "
        f"the {plan.embedding}'s embedding, the {plan.lm_head}'s lm_head",
        "numbers": f"{plan.dtype}, {plan.quantization or 'unquantized'}",
        "positions": f"{plan.max_positions}, RoPE base {plan.rope_theta:.0f}"
        + (f", window {plan.window}" if plan.window else ""),
        "switches": ", ".join(plan.switches),
        "drafts": plan.tree and f"{plan.tree} (steps/topk/tokens)",
        "attention": _attention(plan),
        "memory": _memory(plan),
    }
    return "\n".join(f"{label:<11}{sanitized(text)}" for label, text in rows.items() if text)


def _attention(plan: Plan) -> str:
    backends = {
        "target": plan.attention_backend,
        "prefill": plan.prefill_attention_backend,
        "decode": plan.decode_attention_backend,
        "draft": plan.draft_attention_backend,
    }
    return ", ".join(f"{role} {name}" for role, name in backends.items() if name)


def _memory(plan: Plan) -> str | None:
    if plan.memory is None:
        return None
    return (
        f"per rank, about {plan.memory.weights / 2**20:,.0f} MiB of weights, "
        f"{plan.memory.graph_buffers / 2**20:,.0f} MiB of graph buffers, "
        f"{plan.memory.kv_per_token:,} bytes of KV a token"
    )
