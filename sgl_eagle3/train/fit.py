"""The training loop. It saves its place, so the same call resumes it."""

import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from sgl_eagle3.errors import UserError
from sgl_eagle3.train.muon import Muon
from sgl_eagle3.train.samples import Sample
from sgl_eagle3.train.student import Student

CHECKPOINT_VERSION = 1

_BATCH_TOKENS = 1024
_LEARNING_RATE = 7e-3
_WEIGHT_DECAY = 0.1
_WARM_UP_UPDATES = 15
# Each draft step costs as much as the first and teaches less, so it joins later in the run.
_STEPS_JOIN_AT = (0.0, 0.6, 0.9)
_SAVE_SECONDS = 60
_REPORTS = 10


@dataclass(frozen=True)
class Progress:
    done: float  # share of the run
    loss: float
    acceptance: list[float]  # on held-out answers, at each position, given those before it


def _answer_tokens(samples: Sequence[Sample]) -> int:
    return sum(len(sample.answer) for sample in samples)


def _batches(samples: Sequence[Sample]) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    for sample in samples:
        batch.append(sample)
        if _answer_tokens(batch) >= _BATCH_TOKENS:
            yield batch
            batch = []
    if batch:
        yield batch


def acceptance(student: Student, samples: Sequence[Sample]) -> list[float]:
    steps = len(_STEPS_JOIN_AT)
    counts = torch.stack([student.accepted(batch, steps) for batch in _batches(samples)])
    return [accepted / max(reached, 1) for accepted, reached in counts.sum(0).tolist()]


def fit(
    student: Student,
    samples: Sequence[Sample],
    held_out: Sequence[Sample],
    *,
    epochs: int,
    seconds: float,
    checkpoint: Path,
    report: Callable[[Progress], None],
) -> None:
    """Ends after `epochs` or `seconds`, and the learning rate falls to zero at the earlier."""
    rng = random.Random(0)
    rounds = (_batches(rng.sample(samples, len(samples))) for _ in range(epochs))
    total = epochs * _answer_tokens(samples)
    weights = list(student.parameters())
    optimizers = [
        Muon([w for w in weights if w.ndim == 2], _LEARNING_RATE, _WEIGHT_DECAY),
        torch.optim.AdamW([w for w in weights if w.ndim != 2], _LEARNING_RATE, weight_decay=0),
    ]
    parts = [student, *optimizers]
    update, spent = _restore(checkpoint, parts) if checkpoint.exists() else (0, 0.0)
    batches = itertools.chain.from_iterable(rounds)
    seen = sum(map(_answer_tokens, itertools.islice(batches, update)))
    started, saved = time.monotonic() - spent, time.monotonic()

    def done() -> float:
        in_time = (time.monotonic() - started) / seconds if update else 0
        return min(1, max(seen / total, in_time))

    while (before := done()) < 1:
        batch = next(batches)
        loss = student.loss(batch, steps=sum(before >= share for share in _STEPS_JOIN_AT))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        update, seen = update + 1, seen + _answer_tokens(batch)
        rate = _LEARNING_RATE * min(update / _WARM_UP_UPDATES, 1 - before)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        after = done()
        if after == 1 or time.monotonic() - saved > _SAVE_SECONDS:
            _save(checkpoint, parts, update, time.monotonic() - started)
            saved = time.monotonic()
        if int(after * _REPORTS) > int(before * _REPORTS):
            report(Progress(after, loss.item(), acceptance(student, held_out)))


def _save(path: Path, parts: list[torch.nn.Module], update: int, spent: float) -> None:
    states = [part.state_dict() for part in parts]
    partial = path.with_suffix(".partial")
    torch.save(
        {"version": CHECKPOINT_VERSION, "states": states, "update": update, "spent": spent}, partial
    )
    partial.replace(path)


def _restore(path: Path, parts: list[torch.nn.Module]) -> tuple[int, float]:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    if saved["version"] != CHECKPOINT_VERSION:
        raise UserError(
            f"{path} has version {saved['version']}, and this release reads {CHECKPOINT_VERSION}",
            "upgrade sgl-eagle3, or train into another folder",
        )
    for part, state in zip(parts, saved["states"], strict=True):
        part.load_state_dict(state)
    return saved["update"], saved["spent"]
