"""A launch that gets no Plan: what can still be judged, and what becomes of its repairs."""

import os
from dataclasses import replace

from sgl_eagle3.check.geometry import check_geometry, check_sharding, hidden_size
from sgl_eagle3.check.head_config import check_architecture
from sgl_eagle3.check.kind import check_kind
from sgl_eagle3.check.taps import check_width, tap_counts
from sgl_eagle3.check.vocabulary import check_vocabulary
from sgl_eagle3.checkpoint.families import NEWEST_SGLANG
from sgl_eagle3.checkpoint.faults import NotUnderstood
from sgl_eagle3.checkpoint.head import HeadSpec, Kind
from sgl_eagle3.checkpoint.target import Outline, TargetSpec, UnplannedTarget
from sgl_eagle3.findings import CONVERT, Finding, Findings, Level
from sgl_eagle3.launch.settings import Launch

# A launch is given up on at the vocabulary or before, so no later rule's repair gets here.
_ALWAYS_FATAL = ("fc-width", "geometry", "tap-final")
_SERVE_A_COPY = "serve the copy that `sgl-eagle3 convert TARGET HEAD --out DIR` writes"


def check_in_outline(
    head: HeadSpec, limit: UnplannedTarget, launch: Launch, found: Findings
) -> None:
    """Raises NotUnderstood, with what was checked, unless the draft is of another kind."""
    outline = limit.outline
    if launch.algorithm == "EAGLE3" or head.kind in (Kind.EAGLE3, Kind.EAGLE3_MLA):
        _check_gives_taps(head, outline, launch, found)
    # A size that the target does not state is taken from the head, and so contradicts nothing.
    target = TargetSpec(
        name=outline.name,
        hidden_size=outline.hidden_size or hidden_size(head) or 1,
        vocab_size=outline.vocab_size or head.claims.sizes.get("vocab_size") or 1,
    )
    if not check_kind(head, target, launch, found):
        return
    check_architecture(head, found)
    fc = head.matrix("fc") if head.claims.uses_taps and outline.tap_widths else None
    if fc:
        fitting = (w for w in outline.tap_widths if any(fc[1] == n * w for n in tap_counts(head)))
        width = next(fitting, outline.tap_widths[0])
        check_width(head, fc[1], replace(target, hidden_size=width), found)
    if geometry := check_geometry(head, found):
        check_sharding(geometry, launch, found)
    if outline.vocab_size:
        check_vocabulary(head, target, launch, found)

    done = {"the width": bool(fc), "the vocabulary": bool(outline.vocab_size)}
    checked = ["the head's files", "its kind", "its sizes", *filter(done.get, done)]
    skipped = [part for part, is_done in done.items() if not is_done]
    skipped += ["the taps", "the context", "the dtype", "the tree", "the attention backends"]
    raise NotUnderstood(
        f"{limit.message}\nchecked: {', '.join(checked)}\nnot checked: {', '.join(skipped)}"
    )


def _check_gives_taps(head: HeadSpec, outline: Outline, launch: Launch, found: Findings) -> None:
    has_other_classes = launch.sglang_version[:3] > NEWEST_SGLANG or os.environ.get(
        "SGLANG_EXTERNAL_MODEL_PACKAGE"
    )
    if outline.untapped and head.claims.uses_taps and not has_other_classes:
        found.error(
            "no-taps",
            "SGLang cannot feed an EAGLE3 head from this target",
            f"its class, {outline.untapped}, captures no hidden states",
            "SGLang alone would load all the weights, and then stop",
            remedy="use another --speculative-algorithm, such as NGRAM or STANDALONE; "
            "if your SGLang is patched for this target, set SGL_EAGLE3=0",
        )


def withdraw_repairs(head: HeadSpec, found: Findings, can_convert: bool) -> None:
    """Each becomes an error if SGLang alone cannot survive the fault, and else a warning."""
    correct = _SERVE_A_COPY if can_convert else "correct the head's config.json"
    for at, finding in enumerate(found):
        # The CPU platform replaces a GPU's backend with a Plan or without.
        if finding.level == "repaired" and finding.code != "backend":
            fatal = _stops_sglang(finding, head)
            effect = "SGLang will fail without" if fatal else "this launch goes without"
            message = f"{effect} a repair that cannot be made here\n{finding.message}"
            level: Level = "error" if fatal else "warning"
            found[at] = Finding(finding.code, level, message, _remedy(finding, correct))


def _stops_sglang(finding: Finding, head: HeadSpec) -> bool:
    depends = {
        "dialect": not head.claims.stock_builds_it,
        "draft-vocabulary": "draft_vocab_size" in head.claims.sizes,
    }
    return depends.get(finding.code, finding.code in _ALWAYS_FATAL)


def _remedy(finding: Finding, correct: str) -> str:
    if finding.remedy not in (CONVERT, "none needed"):
        return finding.remedy.removeprefix("none needed; ")
    return correct
