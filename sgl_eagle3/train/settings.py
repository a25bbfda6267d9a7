"""What shapes a run: what the user asked of it, and the recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.model.acceptance import FEWEST_CHATS
from sgl_eagle3.servers.flags import flag_values
from sgl_eagle3.teacher.engines import Engine

# Prompt and answer slots in one batch. SGLang queues what its KV cache cannot hold at once.
_BATCH_TOKENS = {"transformers": 40_000, "sglang": 160_000}
_FULL_BATCH_MINUTES = 40
_NUMERIC_FLAGS = ("--dtype", "--quantization", "--kv-cache-dtype", "--json-model-override-args")

_TUNED_AT_WIDTH = 576


@dataclass(frozen=True)
class Settings:
    """cli/train.py explains each field."""

    target: str
    prompts: Sequence[str]
    out: Path
    start_from: str | None
    keep_answers: bool
    engine: Engine
    launch_flags: Sequence[str]
    minutes: float | None
    disk_gib: float
    answer_tokens: int
    max_prompt_tokens: int
    max_new_tokens: int
    draft_vocab_size: int | None
    taps: Sequence[int] | None
    epochs: int
    steps: int
    learning_rate: float | None
    window: int | None = None  # 0 for none
    is_prompt_limit_given: bool = True
    # No option sets these. A run keeps those that it began with, since its files depend on them.
    skips_repeats: bool = True
    holds_out_chats: bool = True  # else single turns
    fewest_held_out: int = FEWEST_CHATS
    share_within_window: float = 0.9  # of the texts

    @property
    def numeric_flags(self) -> list[tuple[str, list[str]]]:
        """Those of the launch flags that change the target's answers and states."""
        given = flag_values(self.launch_flags)
        return sorted((name, given[name]) for name in _NUMERIC_FLAGS if name in given)

    @property
    def longest_text(self) -> int:
        return self.max_prompt_tokens + self.max_new_tokens

    @property
    def batch_tokens(self) -> int:
        """A batch of answers is not interrupted, so a short run takes small ones."""
        share = min(1, (self.minutes or _FULL_BATCH_MINUTES) / _FULL_BATCH_MINUTES)
        return max(1, int(share * _BATCH_TOKENS[self.engine]))


@dataclass(frozen=True)
class Recipe:
    """Decides how much a head learns from a token. Its repr is part of a checkpoint's name."""

    steps: int = 3  # drafted in a row, each from the head's own last state
    epochs: int = 4
    learning_rate: float = 7e-3
    weight_decay: float = 0.1
    copying_start: bool = True  # attending to a token raises its logit; see `start_copying`
    pointing_loss: float = 0.5
    sharp_share: float = 0.5
    state_loss: float = 6.0
    later_step_weight: float = 0.6  # a step counts only when those before it were accepted
    # Each draft step costs as much as the first and teaches less, so the others join late.
    one_step_share: float = 0.6

    def for_head(self, plan: Plan, fine_tuning: bool) -> "Recipe":
        # Muon's update grows with the square root of a matrix's width.
        rate = self.learning_rate * min(1, _TUNED_AT_WIDTH / plan.hidden_size) ** 0.5
        if not fine_tuning:
            return replace(self, learning_rate=rate)
        # Another trainer's head need not point or give the target's states, and has much to lose.
        return replace(
            self,
            learning_rate=rate / 10,
            state_loss=0,
            pointing_loss=0,
            one_step_share=0,
            weight_decay=0,
        )

    def for_traffic(self, plan: Plan) -> "Recipe":
        """`learn` judges the result before anything serves it, so it can afford larger steps."""
        careful = self.for_head(plan, fine_tuning=True)
        return replace(careful, learning_rate=3 * careful.learning_rate)

    def for_blank(self, plan: Plan) -> "Recipe":
        """A server's first few hundred answers are little data, so they get more passes."""
        return replace(self.for_head(plan, fine_tuning=False), epochs=2 * self.epochs)

    def for_growing(self, plan: Plan, share: float) -> "Recipe":
        """For a head that began blank, and now reads this share of all that it has learned."""
        fresh = self.for_head(plan, fine_tuning=False)
        # Large steps forget what is not read again.
        rate = max(share * fresh.learning_rate, self.for_traffic(plan).learning_rate)
        return replace(fresh, learning_rate=rate)

    def steps_at(self, done: float) -> int:
        """One at first, then all: the longer the chain, the shorter its share of the run."""
        if not self.one_step_share:
            return self.steps
        if done < self.one_step_share:
            return 1
        late = (done - self.one_step_share) / (1 - self.one_step_share)
        return min(self.steps, 2 + int(late**2 * (self.steps - 1)))


def batch_tokens(answer_tokens: float) -> int:
    """Grows with the data, so that little data still gives many updates."""
    return int(2 * answer_tokens**0.5)
