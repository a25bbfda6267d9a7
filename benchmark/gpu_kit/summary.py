"""Holds the measured speeds to the targets, and prints what is known."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from gpu_kit.ledger import Facts, Ledger, Stage
from gpu_kit.speed import GOVERNED, OURS
from sgl_eagle3.bench.contenders import PLAIN

# Our speed over the better of plain decoding and stock EAGLE3 at its best.
_EVERYWHERE, _HIGHER = 0.98, {"chat, 1": 1.10, "quoting, 1": 1.4}


def targets(outcomes: dict[str, dict[str, Facts]], peers: Sequence[str]) -> dict[str, Facts]:
    """By cell. Servers of different stages compare through the plain one that ran beside each."""
    cells: defaultdict[str, Facts] = defaultdict(dict)
    for stage, cases in outcomes.items():
        for cell, facts in cases.items() if stage.startswith("speed") else ():
            cells[cell] |= {n: row["over_plain"] for n, row in facts.get("servers", {}).items()}
    return {cell: _judged(cell, speeds, peers) for cell, speeds in cells.items()}


def _judged(cell: str, speeds: Facts, peers: Sequence[str]) -> Facts:
    rivals = {PLAIN: 1} | {name: speeds[name]["median"] for name in peers if name in speeds}
    best, target = max(rivals, key=rivals.get), _HIGHER.get(cell, _EVERYWHERE)
    missing = [name for name in peers if name not in speeds]
    row: Facts = {"target": target, "best_peer": best, "peers_missing": missing}
    for name in (GOVERNED, OURS):
        if name in speeds:
            ratio, rounds = speeds[name]["median"] / rivals[best], speeds[name]["rounds"]
            row[name] = {
                "over_best_peer": ratio,
                "spread": [min(rounds) / rivals[best], max(rounds) / rivals[best]],
                "verdict": "missed" if ratio < target else "met so far" if missing else "met",
            }
    return row


def show(ledger: Ledger, stages: Sequence[Stage]) -> None:
    for stage in stages:
        counts = Counter(result or "to run" for result in ledger.results(stage).values())
        tally = ", ".join(f"{count} {result}" for result, count in counts.items())
        print(f"{stage.name:19} {tally:22} {stage.purpose}")
        for case, facts in ledger.outcomes.get(stage.name, {}).items():
            for problem in facts.get("problems", ()):
                print(f"    {case}: {problem}")
    cells = ledger.report.get("targets", {})
    for name in (GOVERNED, OURS):
        rows = {cell: row for cell, row in cells.items() if name in row}
        if rows:
            print(f"\nSpeed of {name}, over the best peer (slowest to fastest round):")
        for cell, row in rows.items():
            ratio, (low, high), verdict = row[name].values()
            figures = f"{ratio:.2f} ({low:.2f} to {high:.2f}) over {row['best_peer']}"
            print(f"  {cell:13} {figures:44} target {row['target']:.2f}: {verdict}")
    if cells and "target" not in ledger.report["inputs"]:
        print("Without --target the model is so small that these figures show only overheads.")
    print(f"\nThe report is {ledger.path}.")
