"""From the replicas' reports to one answer: does speculation pay, and what should be done next?"""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from sgl_eagle3.monitoring.counters import SOURCES
from sgl_eagle3.monitoring.progress import progress_of

Report = dict[str, Any]

MTP = "EAGLE"  # the algorithm of a draft that no command of ours can probe, train or replace
CHECK_THE_MTP_LAYER = "check that the checkpoint's MTP layer was trained with these very weights"
_WORST_FIRST = ("plain", "failing", "paused", "stepped_aside", "drafting")
_CLEAR_SPEEDUP = 1.05
_SUSPICIOUS_RATE = 0.2  # a head with taps one layer off still reaches a tenth
_FEWEST_ROUNDS = 64


def summarize(replicas: Sequence[Report]) -> Report:
    """The neediest replica's report, with the counts of all, `pays`, `summary` and `advice`."""
    report = dict(min(replicas, key=lambda each: _WORST_FIRST.index(each["state"])))
    report["replicas"], report["rounds"] = len(replicas), sum(each["rounds"] for each in replicas)
    for name in ("drafted", "accepted"):
        report[name] = {s: _added([each[name][s] for each in replicas]) for s in SOURCES}
    for name in ("accept_length", "speedup", "first_choice_rate"):
        known = [each[name] for each in replicas if each[name] is not None]
        report[name] = statistics.mean(known) if known else None
    report["held_at"] = max(filter(None, (each.get("held_at") for each in replicas)), default=None)
    if recordings := [each["recording"] for each in replicas if each.get("recording")]:
        counts = {n: sum(each.get(n, 0) for each in recordings) for n in ("finished", "written")}
        report["recording"] = recordings[0] | counts
    findings = {tuple(each.items()): each for replica in replicas for each in replica["findings"]}
    report["findings"] = list(findings.values())
    report["progress"] = progress_of(report.get("head", {}).get("provenance"))
    return report | dict(zip(("pays", "summary", "advice"), _judge(report), strict=True))


def _added(rows: list[list[int]]) -> list[int]:
    return [sum(column) for column in itertools.zip_longest(*rows, fillvalue=0)]


def _judge(report: Report) -> tuple[bool | None, str, str]:
    state, speedup = report["state"], report["speedup"]
    learn = _way_to_a_better_head(report)
    if state == "plain":
        return False, "The server decodes without a head.", "follow the remedy above, and restart"
    if state == "failing":
        advice = "run `sgl-eagle3 probe TARGET HEAD`, or serve another with `sgl-eagle3 swap`"
        if report.get("previous_head"):
            advice = "run `sgl-eagle3 swap URL --rollback`"
        elif report.get("algorithm") == MTP:
            advice = CHECK_THE_MTP_LAYER
        return False, "The head accepts next to nothing.", advice
    if state == "paused":
        return False, "Drafting is paused.", "run `sgl-eagle3 swap URL --resume`"
    if report["progress"] and report["progress"]["blank"]:
        is_known = speedup is not None and report["rounds"] >= _FEWEST_ROUNDS
        pays = speedup >= _CLEAR_SPEEDUP if is_known else None
        return pays, "The head is blank: it has yet to learn from the traffic.", learn
    if report["rounds"] < _FEWEST_ROUNDS or report["accept_length"] is None:
        return (
            None,
            "There has been too little traffic, since the last change, to tell if drafts pay.",
            "send some, and look again",
        )
    if state == "stepped_aside":
        return (
            False,
            "The governor has stepped aside: in the latest steps, drafts did not pay.",
            learn,
        )
    if speedup is None:
        summary = f"Each step gives {report['accept_length']:.2f} tokens; the speed-up is unknown."
        bench = "measure it with `sgl-eagle3 bench`, or " * (report.get("algorithm") != MTP)
        return None, summary, f"{bench}use --eagle3-governor on"
    if speedup >= _CLEAR_SPEEDUP:
        return True, f"Speculation pays: about {speedup:.2f}x the speed without drafts.", learn
    return False, f"Speculation gains little or nothing: about {speedup:.2f}x.", learn


def _way_to_a_better_head(report: Report) -> str:
    if report["on_trial"]:
        return "let the traffic finish the new head's trial"
    is_rarely_right = (report["first_choice_rate"] or 1) < _SUSPICIOUS_RATE
    if report.get("algorithm") == MTP:
        return CHECK_THE_MTP_LAYER if is_rarely_right else "nothing needs doing"
    if is_rarely_right and not report["progress"]:  # a head of ours lacks only data
        return "the head is rarely right, so run `sgl-eagle3 probe TARGET HEAD`"
    if not report.get("recording"):
        return "launch with --eagle3-record DIR, so that `sgl-eagle3 learn` can improve the head"
    if report["progress"] and report["progress"]["blank"]:
        return (
            "run `sgl-eagle3 learn URL --out DIR --watch`, which needs 100 or more requests; "
            f"{report['recording']['written']:,} are recorded"
        )
    return "with 100 or more new requests recorded, run `sgl-eagle3 learn URL --out DIR`"
