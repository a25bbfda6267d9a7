"""Runs a whole comparison on a ready pair, and holds its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.progress import track

from sgl_eagle3.bench.figures import Figures, summarize
from sgl_eagle3.bench.pair import Pair
from sgl_eagle3.bench.rounds import alternate, batched
from sgl_eagle3.prompts import Conversation


@dataclass(frozen=True, kw_only=True)
class Report:
    version: int = 1  # goes up when a key is removed or changes its meaning
    prompts: int
    max_new_tokens: int
    repeats: int
    mode: str
    findings: list[dict[str, Any]]
    results: list[Figures]


def compare(
    pair: Pair,
    conversations: Sequence[Conversation],
    *,
    max_new_tokens: int,
    concurrencies: Sequence[int] = (1,),
    repeats: int = 1,
) -> Report:
    prompts = [pair.plain.tokenize(conversation) for conversation in conversations]
    results = []
    for concurrency in concurrencies:
        batches = batched(prompts, concurrency)
        rounds = track(
            alternate(pair, batches, max_new_tokens, repeats),
            f"Measuring at concurrency {concurrency}",
            total=len(batches) * repeats,
            console=Console(stderr=True),
            auto_refresh=False,  # drawing during a turn would take CPU time from the server
            transient=True,
        )
        results.append(summarize(list(rounds)))
    return Report(
        prompts=len(prompts),
        max_new_tokens=max_new_tokens,
        repeats=repeats,
        results=results,
        **pair.speculation(),  # asked last, since a server can fall back while serving
    )
