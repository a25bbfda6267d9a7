"""Which servers are up when, so that stock EAGLE3 is measured in its best shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sgl_eagle3.bench.comparison import Comparison
from sgl_eagle3.bench.contenders import STOCK, Contender, started
from sgl_eagle3.bench.report import Report
from sgl_eagle3.bench.search import stock_winners, try_stock
from sgl_eagle3.servers.server import Spawn

_FAILURES_BEFORE_GIVING_UP = 2


@dataclass(frozen=True)
class Schedule:
    plain: Contender
    stock: Sequence[Contender]  # one for each shape
    others: Sequence[Contender]
    room: int  # how many servers can be up at once

    @property
    def side_by_side(self) -> bool:
        return 1 + bool(self.stock) + len(self.others) <= self.room

    def describe(self, concurrencies: int, searched: int = 0) -> str:
        """What it will cost, for the user to read before the first launch."""
        shapes = len(self.stock)
        winners = min(shapes, concurrencies) if self.side_by_side and shapes > 1 else 0
        search = searched * (2 if self.side_by_side else 1)  # each tree, and plain beside it
        launches = 1 + shapes + winners + len(self.others) + search
        text = (
            f"This takes up to {launches} launches{'' if self.side_by_side else ', one at a time'}."
        )
        if shapes > 1:
            tried = ", ".join(str(each.shape) for each in self.stock)
            text += f" Stock EAGLE3 tries {tried}; --stock-shapes can name fewer."
        return text

    def run(self, comparison: Comparison, spawn: Spawn) -> None:
        report = comparison.report
        report.side_by_side = self.side_by_side
        if len(self.stock) < 2:
            comparison.launch([self.plain, *self.stock, *self.others], spawn)
            return
        (self._in_turns if self.side_by_side else self._one_at_a_time)(comparison, spawn)
        if not stock_winners(report):
            report.not_started[STOCK] = next(iter(report.stock_not_served.values()))

    def _in_turns(self, comparison: Comparison, spawn: Spawn) -> None:
        """The others stay up, while the shapes pass through the room that is left."""
        residents = [self.plain, *self.others]
        with started(residents, spawn) as servers:
            plain, *others = comparison.ready(residents, servers)
            comparison.prepare(plain)
            batches = math.ceil(len(self.stock) / (self.room - len(residents)))
            for batch in (self.stock[first::batches] for first in range(batches)):
                if not _is_hopeless(comparison.report):
                    with started(batch, spawn) as entrants:
                        try_stock(comparison, batch, entrants, plain)
            winners = stock_winners(comparison.report)
            for shape, concurrencies in winners.items():
                winner = [each for each in self.stock if each.shape == shape]
                with started(winner, spawn) as launched:
                    stock = comparison.ready(winner, launched)
                    comparison.measure([plain, *stock, *others], concurrencies=concurrencies)
            if not winners:
                comparison.measure([plain, *others])

    def _one_at_a_time(self, comparison: Comparison, spawn: Spawn) -> None:
        """A shape is measured as soon as it leads, since a second launch would cost more."""
        comparison.launch([self.plain], spawn)
        for candidate in self.stock:
            if not _is_hopeless(comparison.report):
                with started([candidate], spawn) as servers:
                    try_stock(comparison, [candidate], servers)
                    if concurrencies := stock_winners(comparison.report).get(str(candidate.shape)):
                        comparison.shapes[STOCK] = candidate.shape
                        comparison.measure(servers, concurrencies=concurrencies)
        comparison.launch(self.others, spawn)


def _is_hopeless(report: Report) -> bool:
    """Then the fault lies with the head, and further launches would only cost minutes."""
    return len(report.stock_not_served) >= _FAILURES_BEFORE_GIVING_UP and not report.stock_trial
