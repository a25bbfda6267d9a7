"""A comparison's result, as `bench --json` prints it."""

from dataclasses import dataclass, field
from typing import Any

from sgl_eagle3.bench.figures import Figures


@dataclass(frozen=True)
class Trial:
    steps: int
    topk: int
    draft_tokens: int
    speedup: float | None  # None if the launch failed


@dataclass(kw_only=True)
class Report:
    version: int = 1  # goes up when a key is removed or changes its meaning
    prompts: dict[str, int] = field(default_factory=dict)  # by kind of answer
    max_new_tokens: int
    repeats: int
    side_by_side: bool
    results: list[Figures] = field(default_factory=list)  # the baseline first, at each load
    speculation: dict[str, dict[str, Any]] = field(default_factory=dict)  # from /server_info
    not_started: dict[str, str] = field(default_factory=dict)  # and why
    search: list[Trial] = field(default_factory=list)
    best_flags: list[str] = field(default_factory=list)

    def headline(self, server: str) -> list[Figures]:
        """At each concurrency. Looping answers count only if there are no others."""
        kind = self.results[0].answers
        return [each for each in self.results if (each.server, each.answers) == (server, kind)]
