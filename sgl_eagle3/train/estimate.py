"""The memory, disk and time that a run will need, by arithmetic on its shapes."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from sgl_eagle3.checkpoint import Plan, required_tensors
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.weights import weight_files
from sgl_eagle3.devices import matmul_dtype
from sgl_eagle3.model.attention import QUERY_BLOCK, WHOLE_LENGTH
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import Sample
from sgl_eagle3.train import muon
from sgl_eagle3.train.loss import logits_at_once
from sgl_eagle3.train.settings import Recipe, Settings, batch_tokens
from sgl_eagle3.train.timetable import ANSWERING_SHARE

_FLOAT = 4
_FROZEN = ("embed_tokens.weight", "lm_head.weight", "d2t", "t2d")
_USUAL_SHARE_OF_PEAK = 0.6
_EIGENVECTORS_SHARE = 0.25  # of the time that Muon's iteration would take in float32
_DECODE_STEP_SECONDS = 0.02  # a batch's steps come one after another, however fast the device
_TIMED_WEIGHTS, _TIMED_WIDTH, _TIMED_ROWS = 1 << 25, 1024, 64  # more weights than a cache holds

_FEWEST_TOKENS = 30_000  # for a new head


@dataclass(frozen=True)
class Workload:
    """At most: the target may end its answers early."""

    texts: float
    tokens: float
    answer_tokens: float
    written_tokens: float  # those of the answer tokens that the data does not give

    @classmethod
    def of(cls, first_texts: Sequence[Sample], texts: float, settings: Settings) -> "Workload":
        written = sum(settings.max_new_tokens for text in first_texts if not len(text.answer))
        answers = written + sum(len(text.answer) for text in first_texts)
        prompts = sum(text.prompt_length for text in first_texts)
        scale = min(settings.answer_tokens / answers, texts / len(first_texts))
        counts = (len(first_texts), prompts + answers, answers, written)
        return cls(*(scale * count for count in counts))


def state_bytes(plan: Plan) -> int:
    """What is stored for each token: the taps and the final state, in bfloat16."""
    return 2 * (plan.fc_in + plan.target_hidden_size)


def learned_weights(plan: Plan) -> int:
    return sum(map(math.prod, _learned_shapes(plan)))


def _learned_shapes(plan: Plan) -> list[Sequence[int]]:
    return [shape for name, shape in required_tensors(plan).items() if name not in _FROZEN]


def largest_share(plan: Plan, ranks: int, cost: Callable[[Sequence[int]], int]) -> int:
    """The most that one rank's matrices cost in the optimizer."""
    shapes, shares = [shape for shape in _learned_shapes(plan) if len(shape) == 2], [0] * ranks
    for shape, owner in zip(shapes, muon.owners(shapes, ranks), strict=True):
        shares[owner] += cost(shape)
    return max(shares)


def resident_bytes(plan: Plan, device: torch.device, ranks: int = 1) -> int:
    """Weights, gradients and momentum; the embedding; and the three copies of the lm_head."""
    copies = 3 if ranks > 1 else 2  # DDP holds the gradients again, in its buckets
    floats = copies * learned_weights(plan) + largest_share(plan, ranks, math.prod)
    narrow = matmul_dtype(device).itemsize
    lm_heads = plan.draft_vocab_size * plan.hidden_size * (2 + 2 * narrow)
    return _FLOAT * floats + 2 * plan.vocab_size * plan.hidden_size + lm_heads


def setup_bytes(plan: Plan, device: torch.device) -> int:
    """The copying start's rows and squares; on a CPU, beside the head and the target's matrices."""
    solving = _FLOAT * plan.hidden_size * (5 * plan.draft_vocab_size + 6 * plan.hidden_size)
    on_the_host = _FLOAT * learned_weights(plan) + 2 * 2 * plan.vocab_size * plan.hidden_size
    return solving + on_the_host * (device.type == "cpu")


def step_bytes(plan: Plan, tokens: int, longest_text: int, steps: int, device: torch.device) -> int:
    """The peak of one forward and backward pass over `tokens`, above what is resident."""
    narrow = matmul_dtype(device).itemsize
    attended = plan.heads * plan.head_dim
    # Kept for the backward pass. Norms and attention stay in float32.
    wide = 8 * plan.hidden_size + 3 * attended + (steps - 1) / 2 * attended
    products = 4 * plan.intermediate_size + 4 * plan.hidden_size + 2 * plan.kv_heads * plan.head_dim
    kept = steps * plan.layers * (_FLOAT * wide + narrow * products)
    inputs = state_bytes(plan) + _FLOAT * plan.input_width + 2 * narrow * plan.hidden_size
    if longest_text <= WHOLE_LENGTH:
        kept += steps * plan.layers * plan.heads * longest_text * _FLOAT
    scores = 4 * _FLOAT * plan.heads * QUERY_BLOCK * longest_text
    logits = 3 * narrow * min(logits_at_once(device), tokens * plan.draft_vocab_size)
    return int(tokens * (kept + inputs)) + max(scores, logits)


@dataclass(frozen=True)
class TargetCost:
    """Of running the target in transformers."""

    stored_bytes: int
    weights: float
    kv_values: int  # for each token

    @classmethod
    def of(cls, folder: Path, plan: Plan, dtype: str | None) -> "TargetCost":
        stored = sum((folder / file).stat().st_size for file in weight_files(Folder(folder)))
        kv_values = 2 * plan.target_layers * plan.kv_heads * plan.head_dim
        return cls(stored, stored / (4 if dtype == "float32" else 2), kv_values)

    def memory_bytes(self, plan: Plan, batch_tokens: int, device: torch.device) -> int:
        size = 2 if device.type == "cuda" else matmul_dtype(device).itemsize
        batch = batch_tokens * (size * self.kv_values + 2 * state_bytes(plan))
        return int(max(self.stored_bytes, size * self.weights) + batch)

    def seconds(self, tokens: float, device: torch.device) -> float:
        return 2 * self.weights * tokens / _usual_flops(device)

    def decode_seconds(self, rows: int, device: torch.device) -> float:
        """One step of a batch. With few rows it waits for memory, so it is timed at that shape."""
        outputs = math.ceil(min(self.weights, _TIMED_WEIGHTS) / _TIMED_WIDTH)
        matrix = torch.ones(outputs, _TIMED_WIDTH, dtype=matmul_dtype(device), device=device)
        inputs = matrix.new_ones(min(rows, _TIMED_ROWS), _TIMED_WIDTH)
        streaming = _best_seconds(lambda: inputs @ matrix.T) * self.weights / matrix.numel()
        return max(_DECODE_STEP_SECONDS, streaming, self.seconds(rows, device))


def learning_seconds(
    plan: Plan, recipe: Recipe, tokens: float, device: torch.device, ranks: int = 1
) -> float:
    steps = sum(recipe.steps_at(percent / 100) for percent in range(100)) / 100
    logits = 4 * plan.draft_vocab_size * plan.hidden_size
    per_token = (logits + steps * (logits + 6 * learned_weights(plan))) / ranks
    update = largest_share(plan, ranks, muon.operations)
    share = 1 if matmul_dtype(device) == torch.bfloat16 else _EIGENVECTORS_SHARE
    per_token += share * update / batch_tokens(tokens)
    return recipe.epochs * tokens * per_token / _usual_flops(device)


@functools.cache
def _usual_flops(device: torch.device) -> float:
    size = 4096 if device.type == "cuda" else 512
    matrix = torch.ones(size, size, dtype=matmul_dtype(device), device=device)
    return _USUAL_SHARE_OF_PEAK * 2 * size**3 / _best_seconds(lambda: matrix @ matrix)


def _best_seconds(product: Callable[[], torch.Tensor]) -> float:
    def seconds() -> float:
        started = time.perf_counter()
        product()[0, 0].item()
        return time.perf_counter() - started

    return min(seconds() for _ in range(5))


@dataclass(frozen=True)
class Forecast:
    """What a run's time will buy, before the target has loaded."""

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
        learning = learning_seconds(plan, recipe, tokens, device, ranks.count)
        learning += share * reading * streamed * recipe.epochs / ranks.count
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
