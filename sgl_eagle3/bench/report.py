"""A comparison's result, as `bench --json` prints it."""

from dataclasses import dataclass, field
from typing import Any

from sgl_eagle3.bench.figures import Figures
from sgl_eagle3.bench.heads import HeadDifference
from sgl_eagle3.bench.speed import Interval
from sgl_eagle3.servers.sampling import GREEDY, Sampling

_FEWEST_REPEATS_FOR_MEDIANS = 3


@dataclass(frozen=True)
class Trial:
    steps: int
    topk: int
    draft_tokens: int
    speedup: float | None = None  # None if the launch failed
    tokens_per_second: float | None = None
    plain_tokens_per_second: float | None = None  # side by side, each tree has its own baseline
    speedup_interval: Interval | None = None


@dataclass(frozen=True)
class ShapeTrial:
    shape: str
    concurrency: int
    tokens_per_second: float
    speedup: float | None  # None unless plain decoding took turns with it


@dataclass(kw_only=True)
class Report:
    version: int = 1  # goes up when a key is removed or changes its meaning
    prompts: dict[str, int] = field(default_factory=dict)  # by kind of answer
    max_new_tokens: int
    repeats: int
    side_by_side: bool
    sampling: Sampling = GREEDY
    context_tokens: int = 0
    mean_prompt_tokens: float = 0  # with the context and the chat template
    results: list[Figures] = field(default_factory=list)  # the baseline first, at each load
    speculation: dict[str, dict[str, Any]] = field(default_factory=dict)  # from /server_info
    not_started: dict[str, str] = field(default_factory=dict)  # and why
    stock_trial: list[ShapeTrial] = field(default_factory=list)
    stock_not_served: dict[str, str] = field(default_factory=dict)  # by shape, and why
    head_differences: list[HeadDifference] = field(default_factory=list)
    search: list[Trial] = field(default_factory=list)
    best_flags: list[str] = field(default_factory=list)  # empty if no tree beat plain decoding

    @property
    def has_medians(self) -> bool:
        return self.repeats >= _FEWEST_REPEATS_FOR_MEDIANS

    def headline(self, server: str) -> list[Figures]:
        """At each concurrency. Looping answers count only if there are no others."""
        kind = self.results[0].answers
        return [each for each in self.results if (each.server, each.answers) == (server, kind)]
