"""Puts the governor's choices into effect, through SGLang's adaptive runtime states."""

import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from sglang.srt.runtime_context import get_context, get_spec
from sglang.srt.speculative import eagle_worker_v2 as stock
from torch import Tensor

from sgl_eagle3.drafting.governor import OFF, Gear, Governor, gears_up_to
from sgl_eagle3_srt import versions
from sgl_eagle3_srt.rebinding import rebound
from sgl_eagle3_srt.speculative.ranks import Ranks


@dataclass(frozen=True)
class _Step:
    gear: Gear
    paths: Tensor | None  # the accepted nodes, on their way to the host
    is_typical: bool


class Gearbox:
    """Shifts down before a step, and up after one: more drafts need KV slots and a warm head."""

    def __init__(self, worker: Any, ranks: Ranks) -> None:
        self._worker, self._ranks = worker, ranks
        self.gear = self._wanted = Gear(
            worker.speculative_num_steps, worker.speculative_num_draft_tokens
        )
        self.steps_in: Counter[Gear] = Counter()
        self._states = {self.gear: _current_state(worker)}
        self._governor = Governor(gears_up_to(self.gear, worker.topk))
        self._in_flight: deque[_Step] = deque()  # the overlap scheduler runs a step ahead
        self._follows_decode = False
        self._last_end = 0.0

    def build_lower_gears(self) -> None:
        with versions.building_runtime_states(self._worker):
            for gear in self._governor.gears[:-1]:
                self._states[gear] = self._worker.build_adaptive_runtime_state(*gear)

    @property
    def stays_off(self) -> bool:
        return self._wanted == OFF

    def before_prefill(self) -> None:
        self._follows_decode = False

    def before_decode(self, requests: int) -> None:
        gears = self._governor.gears
        chosen = gears.index(self._governor.choose(requests)) if self._ranks.rank == 0 else 0
        self._wanted = gears[self._ranks.firsts(chosen)]
        if self._wanted < self.gear:
            self._shift()

    def skip_draft_extend(self, batch: Any, result: Any) -> None:
        self._worker._stub_skipped_draft_extend(batch, result)

    def after_decode(self, result: Any) -> None:
        self.steps_in[self.gear] += 1
        if self._ranks.rank == 0:
            paths = None if self.gear == OFF else result.accept_index.to("cpu", non_blocking=True)
            warms_head = self.gear == OFF and not self.stays_off
            self._in_flight.append(_Step(self.gear, paths, self._follows_decode and not warms_head))
        self._follows_decode = True
        if self._wanted > self.gear:
            self._shift()

    def on_step_end(self, requests: int) -> None:
        """SGLang has waited for the step's results, so its paths have arrived too."""
        if self._ranks.rank != 0:
            return
        step, now = self._in_flight.popleft(), time.perf_counter()
        hits = [0] * step.gear.nodes
        for path in [] if step.paths is None else step.paths.tolist():
            for node in path:
                hits[node % step.gear.nodes] += node >= 0
        seconds = now - self._last_end if step.is_typical else None
        self._governor.observe(step.gear, requests, hits[1:], seconds)
        self._last_end = now

    def _shift(self) -> None:
        self._states[self.gear] = _current_state(self._worker)  # a weight update may recapture
        self.gear = self._wanted
        # SGLang would log each shift, and add it to a list that only grows.
        with (
            rebound(stock, "log_info_on_rank0", _ignore),
            rebound(get_context(), "_overrides_log", []),
        ):
            self._worker.apply_runtime_state(self._states[self.gear])


def _ignore(*_: object) -> None:
    pass


def _current_state(worker: Any) -> Any:
    draft, target = worker.draft_worker, worker.target_worker.model_runner
    return stock.SpecRuntimeState(
        speculative_num_steps=get_spec().speculative_num_steps,
        speculative_num_draft_tokens=get_spec().speculative_num_draft_tokens,
        draft_attn_backend=draft.draft_attn_backend,
        cuda_graph_runner=draft.cuda_graph_runner,
        target_attn_backend=target.attn_backend,
        target_graph_runner=target.decode_cuda_graph_runner,
        draft_extend_attn_backend=draft.draft_extend_attn_backend,
        cuda_graph_runner_for_draft_extend=draft.cuda_graph_runner_for_draft_extend,
    )
