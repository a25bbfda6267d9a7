"""What a run's time will buy, before the target has loaded."""

import math
from dataclasses import dataclass

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.devices import TrainGroup
from sgl_eagle3.train import estimate
from sgl_eagle3.train.estimate import TargetCost, Workload
from sgl_eagle3.train.recipe import Recipe
from sgl_eagle3.train.settings import Settings
from sgl_eagle3.train.timetable import ANSWERING_SHARE

_FEWEST_TOKENS = 30_000  # for a new head; docs/training.md says what they give


@dataclass(frozen=True)
class Forecast:
    seconds: float
    answer_tokens: float
    epochs: float
    tokens_without_limit: float  # of time

    @classmethod
    def of(
        cls,
        settings: Settings,
        plan: Plan,
        recipe: Recipe,
        target: TargetCost,
        load: Workload,
        streamed: float,
        ranks: TrainGroup,
    ) -> "Forecast":
        """`streamed` is the share of the states that the target computes again in each epoch."""
        limit, device = 60 * (settings.minutes or math.inf), ranks.device
        reading = target.seconds(load.tokens, device)
        rows = max(1, int(min(load.texts, settings.batch_tokens * load.texts / load.tokens)))
        decoding = load.written_tokens / rows * target.decode_seconds(rows, device)
        if settings.engine == "transformers":  # which keeps the states while it decodes
            answering = (reading * (1 - load.written_tokens / load.tokens) + decoding) / ranks.count
        else:
            answering = reading / ranks.count + decoding
        share = min(1, ANSWERING_SHARE * limit / answering)
        tokens = max(1, share * load.answer_tokens)
        learning = estimate.learning_seconds(plan, recipe, tokens, device)
        learning = (learning + share * reading * streamed * recipe.epochs) / ranks.count
        learned = min(1, (limit - share * answering) / learning)
        seconds = share * answering + learned * learning
        return cls(seconds, tokens, learned * recipe.epochs, load.answer_tokens)

    def __str__(self) -> str:
        epochs = f"{_rounded(self.epochs):,.10g}"
        return (
            f"roughly {math.ceil(round(self.seconds / 60, 2)) or 1:,} min, for about "
            f"{_rounded(self.answer_tokens):,.0f} answer tokens and "
            f"{epochs} {'pass' if epochs == '1' else 'passes'} over them"
        )

    def warning(self, settings: Settings) -> str | None:
        if settings.start_from or self.answer_tokens >= _FEWEST_TOKENS:
            return None
        if settings.answer_tokens < _FEWEST_TOKENS:
            remedy = "raise --answer-tokens"
        elif self.tokens_without_limit < _FEWEST_TOKENS:
            remedy = "give more --prompts"
        else:
            remedy = "raise --minutes"
        return (
            f"warning: a new head learns little from fewer than {_FEWEST_TOKENS:,} answer tokens; "
            f"{remedy}, or start --from a trained head"
        )


def _rounded(count: float) -> float:
    return float(f"{count:.2g}")
