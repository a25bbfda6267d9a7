"""The check as one function: read both models, decide whether to judge, and run the rules."""

import contextlib
import logging
from dataclasses import replace
from typing import Any

from sgl_eagle3.check.exactness import exact_arguments
from sgl_eagle3.check.features import EAGLE_FAMILY, FEATURES, check_layout, check_refusals, steers
from sgl_eagle3.check.head_config import overrides_for_the_head
from sgl_eagle3.check.kind import check_kind
from sgl_eagle3.check.planner import make_plan
from sgl_eagle3.check.report import Report, with_findings
from sgl_eagle3.check.unplanned import check_in_outline, withdraw_repairs
from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.checkpoint.config import parse_config
from sgl_eagle3.checkpoint.faults import CheckpointError, HubUnreachable, NotUnderstood
from sgl_eagle3.checkpoint.head import HeadSpec, Kind, read_head
from sgl_eagle3.checkpoint.locate import open_source
from sgl_eagle3.checkpoint.source import Source
from sgl_eagle3.checkpoint.target import TargetSpec, UnplannedTarget, read_target
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import USE_ANOTHER_HEAD, Findings
from sgl_eagle3.launch.flags import misspelt_choices
from sgl_eagle3.launch.settings import Launch

logger = logging.getLogger(__name__)

_DEFAULT_LAUNCH = Launch()
_READABLE_FORMATS = ("auto", "safetensors", "fastsafetensors", "pt")


def check(target: str, head: str | None, launch: Launch = _DEFAULT_LAUNCH) -> Report:
    """Judge `head` on `target`, each a folder or a Hugging Face id. Never raises.

    Reads configs, tensor indexes and the token map. Loads no weights and runs no stored code.
    """
    report = judge(target, head, launch)
    found = Findings(report.findings)
    for feature in () if found.fatal else FEATURES:
        steers(feature, launch, found)
    return with_findings(replace(report, findings=tuple(found)), misspelt_choices(launch), launch)


def judge(target: str, head: str | Source | None, launch: Launch) -> Report:
    """`check`, without the findings on misspelt flags, lookup and the governor."""
    is_targets_own = not head or head == target  # multi-token prediction
    if launch.algorithm not in EAGLE_FAMILY or (is_targets_own and launch.algorithm != "EAGLE3"):
        return Report()
    if launch.enable_return_aux_hidden_states and not head:  # it names a way to tap, and no draft
        return Report()
    found = Findings()
    try:
        plan = _read_and_plan(target, head, launch, found)
        return Report(tuple(found), plan)
    except NotUnderstood as limit:
        exactness = Findings()
        if launch.algorithm == "EAGLE3" and not (found.fatal or launch.is_resolving):
            exact_arguments(None, launch, _has_window(target, launch), exactness)
        if not exactness.fatal:
            headline = "leaving this launch to SGLang"
            found.warning("not-checked", headline, limit.message, remedy=limit.remedy)
        found += exactness
    except HubUnreachable as fault:
        if not found.fatal:
            headline = "leaving this launch to SGLang, unchecked, because the Hub is out of reach"
            found.warning(fault.code, headline, fault.message, remedy=fault.remedy)
    except CheckpointError as fault:
        if launch.algorithm == "EAGLE3":
            found.error(fault.code, fault.message, remedy=fault.remedy)
        else:
            found.clear()
            found.warning(fault.code, fault.message, remedy=fault.remedy)
    except Exception as error:
        # A fault of ours must not stop a launch that SGLang alone would serve.
        logger.debug("the check failed", exc_info=True)
        found.clear()
        found.warning(
            "check-failed",
            "leaving this launch to SGLang, because the check itself failed",
            sanitized(f"{type(error).__name__}: {error}"),
            remedy="please report this, with the head's config.json",
        )
    return Report(tuple(found))


def _read_and_plan(
    target: str, head: str | Source | None, launch: Launch, found: Findings
) -> Plan | None:
    if launch.algorithm == "EAGLE3":
        check_layout(launch, found)
    load_format = launch.speculative_draft_load_format or launch.load_format
    if head and load_format not in _READABLE_FORMATS:
        raise NotUnderstood(f"the draft's load format is {sanitized(load_format)}")
    target_spec = _read_target(target, launch)
    if not head:
        found.error(
            "no-head",
            "EAGLE3 needs a draft head, and none was given",
            remedy=f"add --speculative-draft-model-path: {USE_ANOTHER_HEAD}",
        )
        return None
    if isinstance(head, str):
        head = open_source(head, launch.speculative_draft_model_revision, launch.download_dir)
    head_spec = read_head(head, overrides_for_the_head(_overrides(launch), withheld := Findings()))
    if head_spec.kind in (Kind.EAGLE3, Kind.EAGLE3_MLA):
        found += withheld
    try:
        return _plan(head_spec, target_spec, launch, found)
    except (NotUnderstood, HubUnreachable) as limit:
        if found.fatal and isinstance(limit, NotUnderstood):
            return None  # refused, so nothing is left to SGLang
        withdraw_repairs(head_spec, found, can_convert=isinstance(target_spec, TargetSpec))
        raise


def _overrides(launch: Launch) -> dict[str, Any]:
    text = launch.json_model_override_args or "{}"
    return parse_config(text, "--json-model-override-args").values


def _read_target(target: str, launch: Launch) -> TargetSpec | UnplannedTarget:
    overrides = _overrides(launch)
    try:
        return read_target(open_source(target, launch.revision, launch.download_dir), overrides)
    except UnplannedTarget as limit:
        return limit


def _has_window(target: str, launch: Launch) -> bool:
    """Of a target that we cannot read, a server learns it from SGLang."""
    with contextlib.suppress(Exception):
        spec = _read_target(target, launch)
        return (spec.outline if isinstance(spec, UnplannedTarget) else spec).has_window
    return False


def _plan(
    head: HeadSpec, target: TargetSpec | UnplannedTarget, launch: Launch, found: Findings
) -> Plan | None:
    if isinstance(target, UnplannedTarget):
        if launch.algorithm == "EAGLE3":
            check_refusals(None, launch, found)
        check_in_outline(head, target, launch, found)
        return None
    if not check_kind(head, target, launch, found):
        return None
    if launch.algorithm != "EAGLE3":
        check_layout(launch, found)
    plan = make_plan(head, target, launch, found)
    check_refusals(target, launch, found)
    if not (found.fatal or launch.is_resolving):
        exact_arguments(plan, launch, False, found)  # the Plan's tree already suits a window
    return None if found.fatal else plan
