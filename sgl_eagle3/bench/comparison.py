"""Measures servers on the same prompts, and holds each against the first."""

from collections import defaultdict
from collections.abc import Sequence

from rich.console import Console
from rich.progress import track

from sgl_eagle3.bench.contenders import Contender, speculation, started
from sgl_eagle3.bench.display import waiting_for
from sgl_eagle3.bench.figures import summarize
from sgl_eagle3.bench.looping import sort_by_answer
from sgl_eagle3.bench.report import Report
from sgl_eagle3.bench.rounds import Engine, Load, Turn, alternate
from sgl_eagle3.prompts import Conversation
from sgl_eagle3.servers.client import Client
from sgl_eagle3.servers.launch_log import cause_of_exit
from sgl_eagle3.servers.server import Server, ServerFailed, Spawn, wait_until_ready


class Comparison:
    def __init__(
        self, conversations: Sequence[Conversation], concurrencies: Sequence[int], report: Report
    ) -> None:
        self.report = report
        self.loads: dict[tuple[str, int], Load] = {}  # by kind of answer and concurrency
        self._conversations, self._concurrencies = conversations, concurrencies
        self._turns: defaultdict[tuple[str, int], dict[str, list[Turn]]] = defaultdict(dict)

    def launch(self, contenders: Sequence[Contender], spawn: Spawn) -> None:
        """Side by side, or one at a time where each wants the whole device."""
        for group in [contenders] if self.report.side_by_side else [[c] for c in contenders]:
            with started(group, spawn) as servers:
                self.measure(self.ready(group, servers))

    def ready(self, contenders: Sequence[Contender], servers: Sequence[Server]) -> list[Server]:
        needed = [s for c, s in zip(contenders, servers, strict=True) if not c.may_fail]
        with waiting_for([server.name for server in servers]):
            wait_until_ready(*needed)
            for server in needed:
                speculation(server)
            for server in servers:
                try:
                    wait_until_ready(server)
                except ServerFailed as failure:
                    self.report.not_started[server.name] = cause_of_exit(failure.log).strip()
        return [server for server in servers if server.name not in self.report.not_started]

    def measure(self, servers: Sequence[Client], peers: Sequence[Engine] = ()) -> None:
        if not servers:
            return
        self.loads = self.loads or self._plan_loads(servers[0])
        engines = [*servers, *peers]
        for (kind, concurrency), load in self.loads.items():
            turns = list(
                track(
                    alternate(engines, load),
                    f"Measuring {kind} answers at concurrency {concurrency}",
                    total=len(load.groups) * load.repeats * len(engines),
                    console=Console(stderr=True),
                    auto_refresh=False,  # drawing during a turn would take CPU time from it
                    transient=True,
                )
            )
            for engine in engines:
                own = [turn for turn in turns if turn.engine == engine.name]
                self._turns[kind, concurrency][engine.name] = own
        for server in servers:
            if state := speculation(server):  # asked last, since findings can come while serving
                self.report.speculation[server.name] = state
        self.report.results = [
            summarize(turns, next(iter(by_engine.values())), *key)
            for key, by_engine in self._turns.items()
            for turns in by_engine.values()
        ]

    def _plan_loads(self, server: Client) -> dict[tuple[str, int], Load]:
        report = self.report
        Console(stderr=True).print("Answering each prompt once, and then measuring.")
        prompts = [server.tokenize(conversation) for conversation in self._conversations]
        kinds = sort_by_answer(server, prompts, report.max_new_tokens)
        report.prompts = {kind: len(members) for kind, members in kinds.items()}
        return {
            (kind, concurrency): Load(members, concurrency, report.max_new_tokens, report.repeats)
            for is_aside, (kind, members) in enumerate(kinds.items())
            for concurrency in self._concurrencies[: 1 if is_aside else None]
        }
