"""The training loop. It saves its place, so the same call resumes it."""

import contextlib
import ctypes
import functools
import itertools
import platform
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from sgl_eagle3.errors import UserError
from sgl_eagle3.model.attention import WHOLE_LENGTH
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import Sample, Teacher, answer_tokens, passes, with_states
from sgl_eagle3.train.muon import Muon
from sgl_eagle3.train.settings import batch_tokens
from sgl_eagle3.train.storage import read_checkpoint, write_checkpoint
from sgl_eagle3.train.student import Student
from sgl_eagle3.train.timetable import Interruption

_WARM_UP_UPDATES = 15
_SAVE_SECONDS = 60
_SAVING_SHARE = 0.02  # of the time. A wide head's checkpoint has gigabytes, and all ranks wait.
_REPORTS = 10

_M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
_LARGE_BYTES = 256 << 10


@dataclass(frozen=True)
class Progress:
    done: float  # share of the run
    loss: float  # for each token, since the last report


class Learner:
    """One update at a time, with the same gradients on any number of ranks."""

    def __init__(self, student: Student, ranks: TrainGroup, teacher: Teacher | None = None) -> None:
        self.student, self.ranks, self._teacher = student, ranks, teacher
        weights = list(student.parameters())
        self.optimizers = [
            Muon([w for w in weights if w.ndim == 2], student.recipe.weight_decay, ranks),
            torch.optim.AdamW([w for w in weights if w.ndim != 2], lr=0, weight_decay=0),
        ]
        self._model = student
        if ranks.count > 1:
            # Torch renames this option, but 2.9 knows only the old name.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._model = DistributedDataParallel(student, broadcast_buffers=False)

    def backward(self, batch: Sequence[Sample], steps: int) -> float:
        """Leaves the whole batch's gradient on every rank, and returns this rank's mean loss."""
        mine = batch[self.ranks.rank :: self.ranks.count]
        parts, total = list(passes(mine)), 0.0
        if self.ranks.device.type == "cpu" and any(len(s.tokens) > WHOLE_LENGTH for s in mine):
            _return_large_blocks()
        for part in parts:
            keeps_local = self.ranks.count > 1 and part is not parts[-1]
            with self._model.no_sync() if keeps_local else contextlib.nullcontext():
                loss = self._model(with_states(part, self._teacher), steps)
                (loss * self.ranks.count / answer_tokens(batch)).backward()
            total += loss.item()
        return total / answer_tokens(mine)

    def update(self, rate: float) -> None:
        if not torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0).isfinite():
            raise UserError(
                "the gradient is no longer finite",
                "lower --learning-rate; if it is the first update, the target's states overflowed",
            )
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()


def fit(
    learner: Learner,
    samples: Sequence[Sample],
    *,
    seconds: float,
    checkpoint: Path | None,
    report: Callable[[Progress], None],
    on_update: Callable[[float], None] = lambda _done: None,
) -> int:
    """Ends after the epochs or `seconds`, and the learning rate falls to zero at the earlier.

    `seconds` includes the last checkpoint and the last report. Returns how many texts it has
    learned from, counting each epoch's.
    """
    started = time.monotonic()
    recipe, ranks = learner.student.recipe, learner.ranks
    parts = [learner.student, *learner.optimizers]
    update, taken, done = 0, 0, 0.0
    if checkpoint and ranks.broadcast(checkpoint.exists()):
        saved = read_checkpoint(checkpoint)
        update, taken, done = saved["update"], saved["taken"], saved["done"]
        for part, state in zip(parts, saved["states"], strict=True):
            part.load_state_dict(state)
        del saved, state  # a second copy of the weights
    rng = random.Random(0)
    order = (sample for _ in itertools.count() for sample in rng.sample(samples, len(samples)))
    size = batch_tokens(answer_tokens(samples))
    batches = _batches(itertools.islice(order, taken, None), size, ranks.count)
    resumed_at, losses = done, []
    saving, reporting = Interruption(), Interruption()

    while done < 1:
        batch = next(batches)
        losses.append(learner.backward(batch, recipe.steps_at(done)))
        update, taken = update + 1, taken + len(batch)
        learner.update(recipe.learning_rate * min(update / _WARM_UP_UPDATES, 1 - done))
        # Writing the head takes about as long as one more checkpoint.
        closing = reporting.longest + 2 * saving.longest
        spent = (time.monotonic() - started) / max(seconds - closing, seconds / 2)
        in_time = resumed_at + (1 - resumed_at) * spent
        in_texts = taken / (recipe.epochs * len(samples))
        before, done = done, ranks.broadcast(min(1, max(in_texts, in_time)))
        is_milestone = int(done * _REPORTS) > int(before * _REPORTS)
        on_update(done)
        is_due = is_milestone or saving.seconds_since > _SAVE_SECONDS
        saves = done == 1 or (is_due and saving.stays_within(_SAVING_SHARE))
        if checkpoint and ranks.broadcast(saves):
            place = {"update": update, "taken": taken, "done": done}
            with saving.timed():
                _save(checkpoint, place, parts, ranks)
        if is_milestone:
            with reporting.timed():
                report(Progress(done, statistics.mean(ranks.all_gather(statistics.mean(losses)))))
            losses.clear()
    return taken


def _save(path: Path, place: dict[str, float], parts: list[Any], ranks: TrainGroup) -> None:
    states = [part.state_dict() for part in parts]  # which gathers the ranks' momentum
    if ranks.rank == 0:
        write_checkpoint(path, place | {"states": states})


def _batches(samples: Iterator[Sample], tokens: int, at_least: int) -> Iterator[list[Sample]]:
    batch: list[Sample] = []
    for sample in samples:
        batch.append(sample)
        if len(batch) >= at_least and answer_tokens(batch) >= tokens:
            yield batch
            batch = []


@functools.cache
def _return_large_blocks() -> None:
    """A long text's scores come in every size, and leave holes in the heap that glibc keeps.

    Mapping each one anew costs page faults, so a run of short texts does without.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
