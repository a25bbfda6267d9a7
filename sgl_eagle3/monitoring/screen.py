"""The screen of `sgl-eagle3 status`."""

from typing import Any

from sgl_eagle3.check import Finding
from sgl_eagle3.errors import sanitized
from sgl_eagle3.monitoring.advice import MTP, Report
from sgl_eagle3.monitoring.counters import SOURCES

_MOST_POSITIONS = 8


def render_status(report: Report) -> str:
    rows = "\n".join(
        f"{label:<15}{sanitized(text)}" for label, text in _facts(report).items() if text
    )
    findings = [Finding(**each).render() for each in report["findings"]]
    parts = [report["summary"], rows, _positions(report), *findings, f"Next: {report['advice']}."]
    return "\n\n".join(filter(None, parts))


def describe_head(head: dict[str, Any]) -> str:
    if not head["id"]:
        return "not from a known folder"
    return f"{head['id']} in {head['path']}" if head["path"] else f"{head['id']}, as delivered"


def _facts(report: Report) -> dict[str, str | None]:
    features = [f"{report['mode']} mode", *(n for n in ("lookup", "governor") if report[n])]
    features += [f"{report['replicas']} replicas"] * (report["replicas"] > 1)
    state = {"state": f"{report['state'].replace('_', ' ')} ({', '.join(features)})"}
    size, recording, before = (report.get(n) for n in ("draft_size", "recording", "previous_head"))
    kept = recording and f"{recording['written']:,} requests, in {recording['folder'] or 'memory'}"
    if report["state"] == "plain":
        return state | {"recording": kept}
    length, rate, speedup = (report[n] for n in ("accept_length", "first_choice_rate", "speedup"))
    cap = report.get("held_at")
    is_mtp = report.get("algorithm") == MTP
    head = "an MTP layer or an EAGLE head" if is_mtp else describe_head(report["head"])
    return state | {
        "head": head + ", on trial" * report["on_trial"],
        **_learning(report["head"]["provenance"], report["progress"]),
        "rollback to": before and describe_head(before),
        "draft size": size and f"{size['steps']}/{size['draft_tokens']} (steps/tokens verified)",
        "accept length": length and f"{length:.2f} lately",
        "first choice": None if rate is None else f"right {rate:.0%} of the time lately",
        "speed-up": f"about {speedup:.2f}x in the last few hundred steps" if speedup else "unknown",
        "queue": cap and f"requests have waited lately, behind --max-running-requests {cap}",
        "recording": kept,
    }


def _learning(origin: dict[str, Any] | None, progress: dict[str, Any] | None) -> dict[str, str]:
    if not origin or (progress and progress["blank"]):
        return {}
    rows = {"learned": f"{origin.get('date')}, from head {origin.get('parent')}"}
    if progress:
        point = "{accept_length:.2f} from {requests:,} requests"
        rows["progress"] = f"a held-out accept length of {point.format(**progress)}"
        rows["estimate"] = f"about {point.format(**progress['estimate'])}"
    return rows


def _positions(report: Report) -> str:
    sources = [source for source in SOURCES if any(report["drafted"][source])]
    if not sources:
        return ""
    lines = [
        f"Accepted of drafted tokens, in {report['rounds']:,} rounds since the launch "
        "(a tree has several at a position):",
        "position" + "".join(f"{source:>30}" for source in sources),
    ]
    for at in range(min(_MOST_POSITIONS, len(report["drafted"][sources[0]]))):
        pairs = ((report["accepted"][s][at], report["drafted"][s][at]) for s in sources)
        cells = (
            f"{right:,} of {made:,} {right / made:>4.0%}" if made else "" for right, made in pairs
        )
        lines.append(f"{at + 1:>8}" + "".join(f"{cell:>30}" for cell in cells))
    return "\n".join(lines)
