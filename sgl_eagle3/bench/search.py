"""Climbs from one tree to its fastest neighbour. Each tree needs a launch of its own."""

from collections.abc import Callable
from dataclasses import astuple, replace

from sgl_eagle3.bench.comparison import Comparison
from sgl_eagle3.bench.contenders import Lineup, served_tree
from sgl_eagle3.bench.report import Trial
from sgl_eagle3.bench.shapes import feasible
from sgl_eagle3.bench.speed import Speed
from sgl_eagle3.check import Tree
from sgl_eagle3.errors import UserError
from sgl_eagle3.servers.flags import tree_flags
from sgl_eagle3.servers.server import Spawn


def neighbours(tree: Tree) -> list[Tree]:
    steps, topk, tokens = astuple(tree)
    moves = [
        (steps, topk, tokens * 3 // 2),
        (steps, topk, tokens * 3 // 4),
        (steps + 1, topk, tokens),
        (steps - 1, topk, tokens),
        (steps, topk // 2, tokens),
        (steps, topk * 2, max(tokens, steps + 3) if topk == 1 else tokens),
    ]
    trees = [feasible(*move) for move in moves if min(move) > 0]
    return [each for each in dict.fromkeys(trees) if each != tree]


def climb(
    start: Tree, speedup: float, measure: Callable[[Tree], float | None], launches: int
) -> dict[Tree, float | None]:
    tried: dict[Tree, float | None] = {start: speedup}
    for _ in range(launches):
        best = max(tried, key=lambda tree: tried[tree] or 0)
        untried = [tree for tree in neighbours(best) if tree not in tried]
        if not untried:
            break
        tried[untried[0]] = measure(untried[0])
    return tried


def search(done: Comparison, lineup: Lineup, launches: int, spawn: Spawn) -> None:
    """Adds to a finished comparison's report, at its first concurrency."""
    report = done.report
    first = served_tree(report.speculation.get(lineup.ours.name)) or lineup.tree
    assert first is not None
    figures = {first: report.headline(lineup.ours.name)[0]}

    def measure(tree: Tree) -> float | None:
        trial = done.for_another_server()
        candidate = replace(lineup.ours.with_tree(tree), name=str(tree), may_fail=True)
        try:
            # Where plain decoding can take turns with it, the machine's drift cancels out.
            trial.launch([lineup.plain, candidate] if report.side_by_side else [candidate], spawn)
        except UserError:  # it fell back or died, which must not cost the finished figures
            return None
        if trial.report.not_started:
            return None
        figures[tree] = trial.report.headline(candidate.name)[0]
        return figures[tree].speedup

    tried = climb(first, figures[first].speedup, measure, launches)
    report.search = [_trial(tree, figures.get(tree)) for tree in tried]
    best = max(figures, key=lambda tree: figures[tree].speedup)
    report.best_flags = tree_flags(best) if figures[best].speedup > 1 else []


def _trial(tree: Tree, speed: Speed | None) -> Trial:
    shape = (tree.steps, tree.topk, tree.draft_tokens)
    if speed is None:
        return Trial(*shape)
    own = speed.tokens_per_second
    return Trial(*shape, speed.speedup, own, own / speed.speedup, speed.speedup_interval)
