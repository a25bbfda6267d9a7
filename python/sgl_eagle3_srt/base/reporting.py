"""Tells the operator, in the log and in Prometheus, and makes reports fit to send."""

import logging
import math
from collections.abc import Iterable
from typing import Any, get_args

from sglang.srt.runtime_context import get_observability

from sgl_eagle3.check import Finding
from sgl_eagle3_srt.base.status import Mode, Status

logger = logging.getLogger("sgl_eagle3")

SERVING_PLAIN = "serving without speculation (--eagle3-on-fault error stops instead)"
NO_FALLBACK_ALONE = (
    "stopping: under disaggregation both sides must speculate, or neither, so this one cannot "
    "fall back alone"
)


def log_findings(findings: Iterable[Finding]) -> None:
    for finding in findings:
        level = logging.ERROR if finding.level == "error" else logging.WARNING
        logger.log(level, "%s", finding.render())


def announce(status: Status) -> None:
    """Once start-up is over, on one rank."""
    summary = f"sgl-eagle3: mode {status.mode}"
    if plan := status.plan:
        summary += (
            f"; taps {list(plan.taps)}, fc input {plan.fc_in}, the {plan.embedding}'s embedding, "
            f"the {plan.lm_head}'s lm_head, {plan.draft_vocab_size} draft tokens in the vocabulary"
        )
    if adaptive := [name for name in ("lookup", "governor") if getattr(status, name)]:
        summary += f"; with {' and '.join(adaptive)}"
    logger.info(summary)
    if get_observability().enable_metrics:
        from prometheus_client import Gauge  # only after SGLang has named its folder

        gauge = Gauge(
            "sglang:eagle3_mode",
            "1 for the mode in which EAGLE3 runs: graph, eager or plain.",
            ["mode"],
            multiprocess_mode="max",
        )
        for mode in get_args(Mode):
            gauge.labels(mode).set(mode == status.mode)


def sendable(value: Any) -> Any:
    """A path or a provenance may hold what SGLang's JSON and msgpack writers would fail on."""
    match value:
        case str():
            return value.encode(errors="backslashreplace").decode()
        case dict():
            return {sendable(key): sendable(each) for key, each in value.items()}
        case list() | tuple():
            return [sendable(each) for each in value]
        case float() if not math.isfinite(value):
            return None
        case int() if value.bit_length() > 63:
            return str(value)
    return value
