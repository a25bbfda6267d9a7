"""The check as its callers get it: the verdict, and what the verdict does not cover."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sgl_eagle3.check.backends import phases
from sgl_eagle3.check.findings import Finding, Findings, Report, Skipped
from sgl_eagle3.check.flag_table import ALGORITHM, BACKEND_FLAGS, VERSIONS, flags_of
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.check.spelling import report_unknown_value
from sgl_eagle3.check.steering import FEATURES, steers
from sgl_eagle3.check.verdict import check as judge
from sgl_eagle3.errors import sanitized

_DEFAULT_LAUNCH = Launch()
# The part of the launch that a finding leaves unjudged.
_LEAVES = dict.fromkeys(("not-checked", "check-failed", "hub-unreachable"), "head") | dict.fromkeys(
    ("unknown-flag", "unknown-value", "flag-usage"), "flags"
)


def check(target: str, head: str | None, launch: Launch = _DEFAULT_LAUNCH) -> Report:
    """Judge `head` on `target`, each a folder or a Hugging Face id. Never raises.

    Reads configs, tensor indexes and the token map. Loads no weights and runs no stored code.
    """
    report = judge(target, head, launch)
    found = Findings(report.findings)
    for feature in () if found.fatal else FEATURES:
        steers(feature, launch, found)
    return with_findings(replace(report, findings=tuple(found)), _misspelt(launch), launch)


def with_findings(report: Report, first: Sequence[Finding], launch: Launch) -> Report:
    """`report` behind the findings on its flags, with all that is left unjudged."""
    new = dict.fromkeys(finding for finding in first if finding not in report.findings)
    report = replace(report, findings=(*new, *report.findings))
    return replace(report, skipped=tuple(_skipped(report, launch)))


def _misspelt(launch: Launch) -> Findings:
    found = Findings()
    for name in (ALGORITHM, *BACKEND_FLAGS):
        flags = [flags_of(version)[name] for version in VERSIONS]
        value = getattr(launch, flags[0].field)
        if value and not any(flag.allows(value) for flag in flags):
            report_unknown_value(flags[0], value, found)
    return found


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
