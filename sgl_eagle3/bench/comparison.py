"""Measures servers on the same prompts, and holds each against the first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import mean

from sgl_eagle3.bench.contenders import OTHER, OURS, Contender, served_tree, speculation, started
from sgl_eagle3.bench.context import builtin_text, check_room, with_context
from sgl_eagle3.bench.figures import Figures, head_difference, summarize
from sgl_eagle3.bench.replay import requests_of
from sgl_eagle3.bench.report import Report
from sgl_eagle3.bench.turns import (
    Engine,
    Load,
    Request,
    Turn,
    sort_by_answer,
    take_turns,
    waiting_for,
)
from sgl_eagle3.prompts import Conversation
from sgl_eagle3.prompts.messages import Json
from sgl_eagle3.prompts.recorded import tokens_of
from sgl_eagle3.servers.client import Client, Rejected, Replayed
from sgl_eagle3.servers.server import Server, ServerFailed, Spawn, wait_until_ready

Cell = tuple[str, int]  # a kind of answer, and a concurrency


class Comparison:
    def __init__(
        self,
        conversations: Sequence[Conversation],
        concurrencies: Sequence[int],
        report: Report,
        context_text: str | None = None,
        given: Json | None = None,  # the user's flags for sampling, which win over a log's
    ) -> None:
        self.report = report
        self.loads: dict[Cell, Load] = {}
        self.shapes: dict[str, str | None] = {}  # of the server that now has each name
        self._conversations, self._concurrencies = conversations, concurrencies
        self._context_text, self._given = context_text, given or {}
        self._longest_request = 0
        self._turns: defaultdict[Cell, dict[str, list[Turn]]] = defaultdict(dict)
        self._figures: defaultdict[Cell, dict[str, Figures]] = defaultdict(dict)

    def launch(self, contenders: Sequence[Contender], spawn: Spawn) -> None:
        """Side by side, or one at a time where each wants the whole device."""
        for group in [contenders] if self.report.side_by_side else [[c] for c in contenders]:
            with started(group, spawn) as servers:
                self.measure(self.ready(group, servers))

    def baseline(self, cell: Cell) -> list[Turn]:
        return next(iter(self._turns[cell].values()))

    def ready(self, contenders: Sequence[Contender], servers: Sequence[Server]) -> list[Server]:
        self.shapes |= {contender.name: contender.shape for contender in contenders}
        needed = [s for c, s in zip(contenders, servers, strict=True) if not c.may_fail]
        ready = []
        with waiting_for([server.name for server in servers]):
            wait_until_ready(*needed)
            for server in needed:
                # Only the server knows its device and backend, on which a default shape depends.
                if tree := served_tree(speculation(server)):
                    self.shapes[server.name] = str(tree)
            for server in servers:
                try:
                    wait_until_ready(server)
                    ready.append(server)
                except ServerFailed as failure:
                    self.report.not_started[server.name] = failure.cause.strip()
        return ready

    def prepare(self, baseline: Client) -> None:
        """Settles the requests that every server will get."""
        report, conversations = self.report, self._conversations
        if report.context_tokens:
            text = builtin_text() if self._context_text is None else self._context_text
            conversations = with_context(baseline, conversations, text, report.context_tokens)
        usual, rejections = Request([], report.max_new_tokens, report.sampling), list[Rejected]()
        requests = list(requests_of(baseline, conversations, usual, self._given, rejections))
        if report.context_tokens and requests:
            self._longest_request = max(len(each.prompt) + each.max_new_tokens for each in requests)
            check_room(baseline, self._longest_request)
        if not (kinds := sort_by_answer(baseline, requests, rejections)):
            raise rejections[0]
        served = [request for members in kinds.values() for request in members]
        report.mean_prompt_tokens = mean(len(each.prompt) for each in served)
        report.max_new_tokens = max(each.max_new_tokens for each in requests)
        report.replayed = sum(isinstance(each.sampling, Replayed) for each in served)
        report.recorded = any(each and each.target for each in map(tokens_of, conversations))
        report.rejected = [rejection.message for rejection in rejections]
        report.prompts = {kind: len(members) for kind, members in kinds.items()}
        self.loads = {
            (kind, concurrency): Load(members, concurrency, report.repeats)
            for is_aside, (kind, members) in enumerate(kinds.items())
            for concurrency in self._concurrencies[: 1 if is_aside else None]
        }

    def measure(
        self,
        servers: Sequence[Client],
        peers: Sequence[Engine] = (),
        concurrencies: Sequence[int] | None = None,
    ) -> None:
        """The figures replace any that a server of the same name has at these concurrencies."""
        if not servers:
            return
        if not self.loads:
            self.prepare(servers[0])
        for server in servers if self._longest_request else ():
            check_room(server, self._longest_request)
        for (kind, concurrency), load in self.loads.items():
            if concurrencies is None or concurrency in concurrencies:
                description = f"Measuring {kind} answers at concurrency {concurrency}"
                self._record((kind, concurrency), take_turns([*servers, *peers], load, description))
        for server in servers:
            if state := speculation(server):  # asked last, since findings can come while serving
                self.report.speculation[server.name] = state
        self.report.results = [row for cell in self.loads for row in self._figures[cell].values()]
        self.report.head_differences = [
            head_difference(self._turns[cell][OURS], self._turns[cell][OTHER], *cell)
            for cell in self.loads
            if self._turns[cell].keys() >= {OURS, OTHER}
        ]

    def _record(self, cell: Cell, by_engine: dict[str, list[Turn]]) -> None:
        self._turns[cell] |= by_engine
        for name, turns in by_engine.items():
            figures = summarize(turns, self.baseline(cell), *cell)
            self._figures[cell][name] = replace(figures, shape=self.shapes.get(name))
