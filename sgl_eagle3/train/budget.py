"""Holds a run's estimate against this machine, and names the flags with which it would fit."""

import contextlib
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.errors import UserError
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import PASS_TOKENS
from sgl_eagle3.train import estimate
from sgl_eagle3.train.estimate import Forecast
from sgl_eagle3.train.settings import Recipe, Settings

GIB = 2**30


@dataclass(frozen=True)
class Budget:
    settings: Settings
    plan: Plan
    recipe: Recipe
    target: estimate.TargetCost
    workload: estimate.Workload
    ranks: TrainGroup

    @property
    def streams(self) -> bool:
        return self._all_states > self.settings.disk_gib * GIB

    def describe(self) -> list[str]:
        memory = self._learning_bytes(self.settings.longest_text, self.recipe.steps)
        memory = memory + self._teacher_bytes if self.streams else max(memory, self._teacher_bytes)
        streamed = 1 - self._stored_states / self._all_states
        forecast = Forecast.of(
            self.settings, self.plan, self.recipe, self.target, self.workload, streamed, self.ranks
        )
        expected = (
            f"expect up to {_gib(memory)} of memory on each device, "
            f"{_gib(self._stored_states + self._other_files)} of disk and {forecast}"
            + "; states beyond --disk-gib are computed again in each epoch"
            * self.streams
        )
        return [expected, *filter(None, [forecast.warning(self.settings)])]

    def require_room(self, work: Path) -> None:
        free = free_memory(self.ranks)
        if self._teacher_bytes > free:
            raise UserError(
                f"the target needs {_gib(self._teacher_bytes)} in transformers, "
                f"and a device has {_gib(free)} free",
                "spread it over several devices with --engine sglang --tp-size N",
            )
        self.require_memory(free - self._teacher_bytes * self.streams)
        used = sum(file.stat().st_size for file in work.glob("*-*"))
        room = shutil.disk_usage(work).free + used - self._other_files
        if self._stored_states > room:
            smaller = f"add --disk-gib {math.floor(9 * room / GIB) / 10:g}, or " * (room > 0)
            raise UserError(
                f"the run needs {_gib(self._stored_states + self._other_files)} of disk, "
                f"and there is room for {_gib(room + self._other_files)}",
                f"{smaller}choose another disk for --out",
            )

    def require_memory(self, free: float) -> None:
        needed = self._learning_bytes(self.settings.longest_text, self.recipe.steps)
        if needed > free:
            raise UserError(
                f"learning needs {_gib(needed)} on each device, and {_gib(free)} is free",
                "; or ".join(self._ways_to_fit(free)),
            )

    def _ways_to_fit(self, free: float) -> list[str]:
        settings, steps, ways = self.settings, self.recipe.steps, []
        fitting = (
            n for n in range(steps, 0, -1) if self._learning_bytes(settings.longest_text, n) <= free
        )
        if fewer := next(fitting, None):
            ways.append(f"use --steps {fewer}")
        for length in range(settings.longest_text, PASS_TOKENS - 1, -256):
            if self._learning_bytes(length, steps) <= free:
                new = max(1, settings.max_new_tokens * length // settings.longest_text)
                ways.append(f"use --max-prompt-tokens {length - new} --max-new-tokens {new}")
                break
        if self.streams and settings.engine == "sglang":
            ways.append("leave the head more room with a lower --mem-fraction-static")
        if self.streams:
            ways.append(f"store all states with --disk-gib {math.ceil(self._all_states / GIB)}")
        return ways or ["lower --draft-vocab-size, or use a device with more memory"]

    def _learning_bytes(self, length: int, steps: int) -> int:
        plan, device = self.plan, self.ranks.device
        step = estimate.step_bytes(plan, max(length, PASS_TOKENS), length, steps, device)
        learning = estimate.resident_bytes(plan, device, self.ranks.count) + step
        return max(learning, estimate.setup_bytes(plan, device))

    @property
    def _teacher_bytes(self) -> int:
        if self.settings.engine == "sglang":
            return 0  # the server sizes itself, and refuses for itself
        batch = int(min(self.settings.batch_tokens, self._tokens))
        return self.target.memory_bytes(self.plan, batch, self.ranks.device)

    @property
    def _tokens(self) -> float:
        """Answering stops only between rounds, so it can pass --answer-tokens by one."""
        load, settings = self.workload, self.settings
        if round(load.answer_tokens) < settings.answer_tokens:
            return load.tokens
        writers = self.ranks.count if settings.engine == "transformers" else 1
        return load.tokens + writers * settings.batch_tokens

    @property
    def _all_states(self) -> float:
        return self._tokens * estimate.state_bytes(self.plan)

    @property
    def _stored_states(self) -> float:
        return min(self._all_states, self.settings.disk_gib * GIB)

    @property
    def _other_files(self) -> float:
        """The tokens, the head, and two checkpoints while one replaces the other."""
        lm_head = 4 * self.plan.draft_vocab_size * self.plan.hidden_size
        return 8 * self._tokens + lm_head + 20 * estimate.learned_weights(self.plan)


def free_memory(ranks: TrainGroup) -> float:
    """For this rank."""
    if ranks.device.type == "cuda":
        torch.cuda.empty_cache()
        return float(torch.cuda.mem_get_info(ranks.device)[0])
    free: float = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit, or the word "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss * ranks.on_this_node)
    return free / ranks.on_this_node


def _gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{math.ceil(max(0, size) / 2**20)} MiB"
