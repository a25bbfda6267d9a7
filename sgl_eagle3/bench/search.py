"""Looks for the fastest shape of draft, for stock EAGLE3 and for us. Each needs a launch.

These times never enter the figures: the fastest of several noisy runs is partly the luckiest.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import astuple

from sgl_eagle3.bench.comparison import Comparison
from sgl_eagle3.bench.contenders import (
    ADAPTIVE,
    OURS,
    PLAIN,
    Contender,
    Lineup,
    feasible,
    served_tree,
    speculation,
    started,
)
from sgl_eagle3.bench.figures import Speed, decode_clock, rate, speed_of, wall_clock
from sgl_eagle3.bench.report import Report, StockShapeTrial, TreeTrial
from sgl_eagle3.bench.turns import Load, Turn, take_turns, waiting_for
from sgl_eagle3.check import Tree
from sgl_eagle3.errors import UserError
from sgl_eagle3.servers.client import Answer, Sampling, TokenIds
from sgl_eagle3.servers.flags import tree_flags
from sgl_eagle3.servers.server import Server, ServerFailed, Spawn, wait_until_ready

_TRIAL_PROMPTS, _LONG_TRIAL_PROMPTS = 6, 2
_TRIAL_TOKENS = 64


class _Entrant:
    """One shape's server. Its failure takes it out of the race, and leaves the others in."""

    def __init__(self, candidate: Contender, server: Server) -> None:
        self.name, self._server = str(candidate.shape), server
        self.failure = ""

    def check(self) -> None:
        """Waits for the server, which must draft as its name says."""
        try:
            wait_until_ready(self._server)
            speculation(self._server)
            if self.name == ADAPTIVE and self._server.info().get("speculative_adaptive") is False:
                self.failure = "SGLang turns --speculative-adaptive off for this launch"
        except UserError as error:
            self._fail(error)

    def answer(
        self, prompt: TokenIds, max_new_tokens: int, cache_salt: str, sampling: Sampling
    ) -> Answer:
        if not self.failure:
            try:
                return self._server.answer(prompt, max_new_tokens, cache_salt, sampling)
            except UserError as error:
                self._fail(error)
        return Answer([], 0, [], 0, 0)

    def _fail(self, error: UserError) -> None:
        self.failure = error.cause.strip() if isinstance(error, ServerFailed) else error.message


def _entrants(candidates: Sequence[Contender], servers: Sequence[Server]) -> list[_Entrant]:
    entrants = [_Entrant(*each) for each in zip(candidates, servers, strict=True)]
    with waiting_for([f"{each.name} {each.shape}" for each in candidates]):
        for entrant in entrants:
            entrant.check()
    return entrants


def _race(entrants: list[_Entrant], plain: Sequence[Server], load: Load) -> dict[str, list[Turn]]:
    """The turns of those that finish. Beside `plain`, the drift between launches cancels out."""
    running = [each for each in entrants if not each.failure]
    if not running:
        return {}
    turns = take_turns([*running, *plain], load, f"Trying shapes at concurrency {load.concurrency}")
    for entrant in running:
        if not entrant.failure:
            entrant.check()  # it may have fallen back while it served
        if entrant.failure:
            del turns[entrant.name]
    return turns


def try_stock(
    comparison: Comparison,
    candidates: Sequence[Contender],
    servers: Sequence[Server],
    *plain: Server,
) -> None:
    """Adds a short trial of these shapes to the report, at each concurrency."""
    report, entrants = comparison.report, _entrants(candidates, servers)
    fewest = _LONG_TRIAL_PROMPTS if report.context_tokens else _TRIAL_PROMPTS
    # A long prefill is the same for every shape, and its noise would drown their differences.
    clock = decode_clock if report.context_tokens else wall_clock
    for (kind, concurrency), load in comparison.loads.items():
        if kind != next(iter(report.prompts)):  # ordinary answers come first
            continue
        some = load.thinned(max(fewest, concurrency)).requests
        short = Load([request.capped(_TRIAL_TOKENS) for request in some], concurrency)
        speeds = {name: rate(turns, clock) for name, turns in _race(entrants, plain, short).items()}
        baseline = speeds.pop(PLAIN, None)
        report.stock_trial += [
            StockShapeTrial(shape, concurrency, speed, speed / baseline if baseline else None)
            for shape, speed in speeds.items()
        ]
    report.stock_not_served |= {each.name: each.failure for each in entrants if each.failure}


def stock_winners(report: Report) -> dict[str, list[int]]:
    """The shapes that lead so far, and the concurrencies at which they do."""
    finished = [each for each in report.stock_trial if each.shape not in report.stock_not_served]
    winners: dict[str, list[int]] = {}
    for concurrency in dict.fromkeys(each.concurrency for each in finished):
        rivals = [each for each in finished if each.concurrency == concurrency]
        best = max(rivals, key=lambda each: each.speedup or each.tokens_per_second)
        winners.setdefault(best.shape, []).append(concurrency)
    return winners


def search(done: Comparison, lineup: Lineup, launches: int, spawn: Spawn) -> None:
    """Adds trees of ours to a finished comparison's report, at its first concurrency."""
    report, (cell, load) = done.report, next(iter(done.loads.items()))
    first = served_tree(report.speculation.get(OURS)) or lineup.tree
    assert first is not None
    speeds: dict[Tree, Speed] = {first: report.headline(OURS)[0]}

    def measure(tree: Tree) -> float | None:
        candidate = lineup.ours.with_shape(tree)
        group = [candidate, lineup.plain] if report.side_by_side else [candidate]
        # Not even the plain server's failure may cost the finished figures.
        with contextlib.suppress(UserError), started(group, spawn) as (server, *plain):
            entrants = _entrants([candidate], [server])
            wait_until_ready(*plain)
            turns = _race(entrants, plain, load)
            if str(tree) in turns:
                speeds[tree] = speed_of(turns[str(tree)], turns.get(PLAIN) or done.baseline(cell))
                return speeds[tree].speedup
        return None

    tried = climb(first, speeds[first].speedup, measure, launches)
    report.search = [_tree_trial(tree, speeds.get(tree)) for tree in tried]
    best = max(speeds, key=lambda tree: speeds[tree].speedup)
    report.best_flags = tree_flags(best) if speeds[best].speedup > 1 else []


def _tree_trial(tree: Tree, speed: Speed | None) -> TreeTrial:
    shape = (tree.steps, tree.topk, tree.draft_tokens)
    if speed is None:
        return TreeTrial(*shape)
    own = speed.tokens_per_second
    return TreeTrial(*shape, speed.speedup, own, own / speed.speedup, speed.speedup_interval)


def climb(
    start: Tree, speedup: float, measure: Callable[[Tree], float | None], launches: int
) -> dict[Tree, float | None]:
    """Tries the neighbours of the fastest tree so far."""
    tried: dict[Tree, float | None] = {start: speedup}
    for _ in range(launches):
        best = max(tried, key=lambda tree: tried[tree] or 0)
        untried = [tree for tree in _neighbours(best) if tree not in tried]
        if not untried:
            break
        tried[untried[0]] = measure(untried[0])
    return tried


def _neighbours(tree: Tree) -> list[Tree]:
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
