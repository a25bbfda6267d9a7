"""A launch that is checked, but whose head SGLang serves itself: the speculative tier is off."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view

from sgl_eagle3.check import Finding, Report
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.compat.tier import is_live

# The repairs that are made in the server's arguments, and so need no worker of ours.
_OF_THE_ARGUMENTS = ("algorithm", "backend", "backend-sinks", "tree")


def without_head_repairs(report: Report) -> Report:
    return replace(report, findings=tuple(map(_unrepaired, report.findings)))


def _unrepaired(finding: Finding) -> Finding:
    if finding.level != "repaired" or finding.code in _OF_THE_ARGUMENTS:
        return finding
    message = f"this head needs a repair that this SGLang cannot be given\n{finding.message}"
    remedy = "serve the copy that `sgl-eagle3 convert TARGET HEAD --out DIR` writes"
    return Finding(finding.code, "warning", message, remedy)


def predict_mode(server_args: Any, step: Callable[[Any], None]) -> None:
    """SGLang's own worker captures the graphs that were asked for, or ends the server."""
    step(server_args)
    status = status_of(server_args)
    if status and not status.plain and not is_live("speculative"):
        has_graphs = resolving_view(server_args).cuda_graph_config.decode.backend != "disabled"
        status.graphs = dict.fromkeys(("draft", "extend"), True) if has_graphs else {}
