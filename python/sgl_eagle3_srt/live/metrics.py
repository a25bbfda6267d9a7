"""The monitor's report as Prometheus metrics, under the labels of SGLang's own."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from sgl_eagle3.check import Finding

_STATES = ("drafting", "stepped_aside", "paused", "failing", "plain")
_OUTCOMES = ("swapped", "refused", "restored", "rolled_back")
# Each with its meaning, and then its own labels.
_COUNTERS = {
    "rounds": ("Decode steps, counted once for each request.",),
    "drafted_tokens": ("Draft tokens that the target has verified.", "source", "position"),
    "accepted_tokens": ("Draft tokens that the target has accepted.", "source", "position"),
    "swaps": ("Changes of the head, and refusals of one.", "outcome"),
}
_GAUGES = {
    "draft_steps": ("Steps of the head in the draft size in use.",),
    "draft_tokens": ("Tokens verified for each request in the draft size in use.",),
    "speedup": ("Estimated speed over decoding without drafts; NaN if unknown.",),
    "first_choice_rate": ("How often the head's first choice was right lately; NaN at first.",),
    "state": ("1 for what speculation is doing.", "state"),
    "head": ("1 for the head that serves.", "head_id"),
    "on_trial": ("1 while the head that serves is on trial.",),
    "finding": ("1 while a finding holds.", "code", "level"),
}


class Metrics:
    def __init__(self, labels: Mapping[str, Any]) -> None:
        from prometheus_client import Counter, Gauge  # only after SGLang has named its folder

        self._labels = list(labels.values())
        self._families: dict[str, Any] = {}
        for name, (meaning, *own) in _COUNTERS.items():
            self._families[name] = Counter(f"sglang:eagle3_{name}", meaning, [*labels, *own])
        for name, (meaning, *own) in _GAUGES.items():
            self._families[name] = Gauge(
                f"sglang:eagle3_{name}", meaning, [*labels, *own], multiprocess_mode="mostrecent"
            )
        self._written: dict[tuple[Any, ...], float] = {}

    def publish(self, report: Mapping[str, Any], findings: Iterable[Finding]) -> None:
        # A series cannot be removed across processes, so a past head or finding goes to 0.
        values = dict.fromkeys(self._written, 0.0) | _series(report, findings)
        for series, value in values.items():
            if self._written.get(series) != value:
                name, *own = series
                metric = self._families[name].labels(*self._labels, *own)
                if name in _COUNTERS:
                    metric.inc(value - self._written.get(series, 0))
                else:
                    metric.set(value)
        self._written = values


def _series(report: Mapping[str, Any], findings: Iterable[Finding]) -> dict[tuple[Any, ...], float]:
    values: dict[tuple[Any, ...], float] = {
        ("rounds",): report["rounds"],
        ("draft_steps",): report["draft_size"]["steps"],
        ("draft_tokens",): report["draft_size"]["draft_tokens"],
        ("on_trial",): report["on_trial"],
        ("head", report["head"]["id"] or "unknown"): 1,
    }
    for name in ("speedup", "first_choice_rate"):
        values[name,] = math.nan if report[name] is None else report[name]
    for name in ("drafted", "accepted"):
        for source, counts in report[name].items():
            values |= {(f"{name}_tokens", source, at): n for at, n in enumerate(counts, 1)}
    values |= {("swaps", outcome): report["swaps"].get(outcome, 0) for outcome in _OUTCOMES}
    values |= {("state", state): state == report["state"] for state in _STATES}
    return values | {("finding", each.code, each.level): 1 for each in findings}
