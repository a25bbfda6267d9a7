"""What the user asked of a run. cli/train.py explains each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sgl_eagle3.check.flag_table import find_flag
from sgl_eagle3.check.options import options_of
from sgl_eagle3.teacher.engines import Engine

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
    # Such a run keeps its repeats and its held-out texts, which its checkpoint depends on.
    began_in_first_release: bool = False

    @property
    def numeric_flags(self) -> list[tuple[str, list[str]]]:
        """Those of the launch flags that change the target's answers and states."""
        given = ((find_flag(o.name), o.values) for o in options_of(self.launch_flags) if o.name)
        return sorted((f.name, values) for f, values in given if f and f.name in _NUMERIC_FLAGS)

    @property
    def longest_text(self) -> int:
        return self.max_prompt_tokens + self.max_new_tokens

    @property
    def batch_tokens(self) -> int:
        """A batch of answers is not interrupted, so a short run takes small ones."""
        share = min(1, (self.minutes or _FULL_BATCH_MINUTES) / _FULL_BATCH_MINUTES)
        return max(1, int(share * _BATCH_TOKENS[self.engine]))
