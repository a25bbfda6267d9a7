"""What the user asked of a run. cli/train.py explains each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sgl_eagle3.servers.flags import flag_values
from sgl_eagle3.teacher.engines import Engine
from sgl_eagle3.train.judge import FEWEST_CHATS

# Prompt and answer slots in one batch. SGLang queues what its KV cache cannot hold at once.
_BATCH_TOKENS = {"transformers": 40_000, "sglang": 160_000}
_FULL_BATCH_MINUTES = 40
_NUMERIC_FLAGS = ("--dtype", "--quantization", "--kv-cache-dtype", "--json-model-override-args")


@dataclass(frozen=True)
class Settings:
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
