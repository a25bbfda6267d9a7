"""What the user asked of a run. cli/train.py explains each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sgl_eagle3.teacher.engines import Engine

# Prompt and answer slots in one batch of the target's KV cache.
_BATCH_TOKENS, _BATCH_TOKENS_PER_MINUTE = 40_000, 1000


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

    @property
    def longest_text(self) -> int:
        return self.max_prompt_tokens + self.max_new_tokens

    @property
    def batch_tokens(self) -> int:
        """A batch of answers is not interrupted, so a short run takes small ones."""
        if self.minutes is None:
            return _BATCH_TOKENS
        return min(_BATCH_TOKENS, int(_BATCH_TOKENS_PER_MINUTE * self.minutes))
