"""A short trial that picks stock EAGLE3's shape for each concurrency.

Its times never enter the figures: the fastest of several noisy runs is partly the luckiest.
"""

from collections.abc import Mapping, Sequence

from sgl_eagle3.bench.comparison import Comparison
from sgl_eagle3.bench.contenders import STOCK, Contender
from sgl_eagle3.bench.progress import take_turns, waiting_for
from sgl_eagle3.bench.report import ShapeTrial
from sgl_eagle3.bench.rounds import Engine, Load
from sgl_eagle3.bench.shapes import ADAPTIVE
from sgl_eagle3.bench.speed import decode_clock, rate, wall_clock
from sgl_eagle3.errors import UserError
from sgl_eagle3.servers.client import Answer, Client, TokenIds
from sgl_eagle3.servers.sampling import Sampling
from sgl_eagle3.servers.server import Server, ServerFailed, wait_until_ready

_PROMPTS, _LONG_PROMPTS = 6, 2
_NEW_TOKENS = 64
_FAILURES_BEFORE_GIVING_UP = 2


class StockTrial:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._report = comparison, comparison.report

    def run(
        self, candidates: Sequence[Contender], servers: Sequence[Server], plain: Client | None
    ) -> None:
        """Where `plain` takes turns with them, the machine's drift between launches cancels out."""
        entrants = [
            _Entrant(str(c.shape), server) for c, server in zip(candidates, servers, strict=True)
        ]
        with waiting_for([f"{STOCK} {entrant.name}" for entrant in entrants]):
            for entrant in entrants:
                entrant.wait()
        for concurrency, load in self._short_loads().items():
            self._time([each for each in entrants if not each.failure], plain, load, concurrency)
        self._report.stock_not_served |= {e.name: e.failure for e in entrants if e.failure}

    def winners(self) -> dict[str, list[int]]:
        """The shapes that lead so far, and the concurrencies at which they do."""
        failed = self._report.stock_not_served
        finished = [each for each in self._report.stock_trial if each.shape not in failed]
        winners: dict[str, list[int]] = {}
        for concurrency in dict.fromkeys(each.concurrency for each in finished):
            rivals = [each for each in finished if each.concurrency == concurrency]
            best = max(rivals, key=lambda each: each.speedup or each.tokens_per_second)
            winners.setdefault(best.shape, []).append(concurrency)
        return winners

    @property
    def is_hopeless(self) -> bool:
        """Then the fault lies with the head, and further launches would only cost minutes."""
        failures = len(self._report.stock_not_served)
        return failures >= _FAILURES_BEFORE_GIVING_UP and not self._report.stock_trial

    def _time(
        self, entrants: Sequence["_Entrant"], plain: Client | None, load: Load, concurrency: int
    ) -> None:
        if not entrants:
            return
        engines: list[Engine] = [*entrants, *([plain] if plain else [])]
        turns = take_turns(engines, load, f"Trying shapes at concurrency {concurrency}")
        # A long prefill is the same for every shape, and its noise would drown their differences.
        clock = decode_clock if self._report.context_tokens else wall_clock
        baseline = rate(turns[plain.name], clock) if plain else 0
        for entrant in entrants:
            if not entrant.failure:
                speed = rate(turns[entrant.name], clock)
                speedup = speed / baseline if baseline else None
                self._report.stock_trial.append(
                    ShapeTrial(entrant.name, concurrency, speed, speedup)
                )

    def _short_loads(self) -> Mapping[int, Load]:
        fewest = _LONG_PROMPTS if self._report.context_tokens else _PROMPTS
        loads: dict[int, Load] = {}
        for (_, concurrency), load in self._comparison.loads.items():
            some = load.thinned(max(fewest, concurrency)).requests
            short = Load([request.capped(_NEW_TOKENS) for request in some], concurrency)
            loads.setdefault(concurrency, short)  # ordinary answers come first
        return loads


class _Entrant:
    """One shape's server. Its failure takes it out of the trial, and leaves the others in."""

    def __init__(self, shape: str, server: Server) -> None:
        self.name, self._server = shape, server
        self.failure = ""

    def wait(self) -> None:
        try:
            wait_until_ready(self._server)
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
