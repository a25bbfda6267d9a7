"""Which servers are up when, so that stock EAGLE3 is measured in its best shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from sgl_eagle3.bench.comparison import Comparison
from sgl_eagle3.bench.contenders import STOCK, Contender, started
from sgl_eagle3.bench.stock_trial import StockTrial
from sgl_eagle3.servers.server import Spawn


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
        trial = StockTrial(comparison)
        (self._in_turns if self.side_by_side else self._one_at_a_time)(comparison, trial, spawn)
        if not trial.winners():
            report.not_started[STOCK] = next(iter(report.stock_not_served.values()))

    def _in_turns(self, comparison: Comparison, trial: StockTrial, spawn: Spawn) -> None:
        """The others stay up, while the shapes pass through the room that is left."""
        residents = [self.plain, *self.others]
        with started(residents, spawn) as servers:
            plain, *others = comparison.ready(residents, servers)
            comparison.prepare(plain)
            batches = math.ceil(len(self.stock) / (self.room - len(residents)))
            for batch in (self.stock[first::batches] for first in range(batches)):
                if not trial.is_hopeless:
                    with started(batch, spawn) as entrants:
                        trial.run(batch, entrants, plain)
            for shape, concurrencies in trial.winners().items():
                winner = [each for each in self.stock if each.shape == shape]
                with started(winner, spawn) as launched:
                    stock = comparison.ready(winner, launched)
                    comparison.measure([plain, *stock, *others], concurrencies=concurrencies)
            if not trial.winners():
                comparison.measure([plain, *others])

    def _one_at_a_time(self, comparison: Comparison, trial: StockTrial, spawn: Spawn) -> None:
        """A shape is measured as soon as it leads, since a second launch would cost more."""
        comparison.launch([self.plain], spawn)
        for candidate in self.stock:
            if not trial.is_hopeless:
                with started([candidate], spawn) as servers:
                    trial.run([candidate], servers, plain=None)
                    if concurrencies := trial.winners().get(str(candidate.shape)):
                        comparison.shapes[STOCK] = candidate.shape
                        comparison.measure(servers, concurrencies=concurrencies)
        comparison.launch(self.others, spawn)
