"""Puts the governor's choices into effect, through SGLang's adaptive runtime states."""

import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any

from sglang.srt.runtime_context import get_context, get_spec
from sglang.srt.speculative import eagle_worker_v2 as stock
from torch import Tensor

from sgl_eagle3.drafting.policy import ZERO_STEPS, AdaptivePolicy, DraftSize, sizes_up_to
from sgl_eagle3_srt.base.tp_group import TpGroup
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.patching import patched


@dataclass(frozen=True)
class _Step:
    size: DraftSize
    paths: Tensor | None  # the accepted nodes, on their way to the host
    is_typical: bool


class RuntimeStateSwitcher:
    """Switches down before a step, and up after one: more drafts need KV slots and a warm head."""

    def __init__(self, worker: Any, group: TpGroup) -> None:
        self._worker, self._group = worker, group
        self.size = self._wanted = DraftSize(
            worker.speculative_num_steps, worker.speculative_num_draft_tokens
        )
        self.steps_in: Counter[DraftSize] = Counter()
        self._states = {self.size: _current_state(worker)}
        self._policy = AdaptivePolicy(sizes_up_to(self.size, worker.topk))
        self._in_flight: deque[_Step] = deque()  # the overlap scheduler runs a step ahead
        self._follows_decode = False
        self._last_end = 0.0

    def build_smaller_states(self) -> None:
        with versions.building_runtime_states(self._worker):
            for size in self._policy.sizes[:-1]:
                self._states[size] = self._worker.build_adaptive_runtime_state(*size)

    @property
    def stays_off(self) -> bool:
        return self._wanted == ZERO_STEPS

    def before_prefill(self) -> None:
        self._follows_decode = False

    def before_decode(self, requests: int) -> None:
        sizes = self._policy.sizes
        chosen = sizes.index(self._policy.choose(requests)) if self._group.rank == 0 else 0
        self._wanted = sizes[self._group.broadcast(chosen)]
        if self._wanted < self.size:
            self._switch()

    def skip_draft_extend(self, batch: Any, result: Any) -> None:
        self._worker._stub_skipped_draft_extend(batch, result)

    def after_decode(self, result: Any) -> None:
        self.steps_in[self.size] += 1
        if self._group.rank == 0:
            paths = (
                None
                if self.size == ZERO_STEPS
                else result.accept_index.to("cpu", non_blocking=True)
            )
            warms_head = self.size == ZERO_STEPS and not self.stays_off
            self._in_flight.append(_Step(self.size, paths, self._follows_decode and not warms_head))
        self._follows_decode = True
        if self._wanted > self.size:
            self._switch()

    def on_step_end(self, requests: int) -> None:
        """SGLang has waited for the step's results, so its paths have arrived too."""
        if self._group.rank != 0:
            return
        step, now = self._in_flight.popleft(), time.perf_counter()
        hits = [0] * step.size.nodes
        for path in [] if step.paths is None else step.paths.tolist():
            for node in path:
                hits[node % step.size.nodes] += node >= 0
        seconds = now - self._last_end if step.is_typical else None
        self._policy.observe(step.size, requests, hits[1:], seconds)
        self._last_end = now

    def _switch(self) -> None:
        self._states[self.size] = _current_state(self._worker)  # a weight update may recapture
        self.size = self._wanted
        # SGLang would log each switch, and add it to a list that only grows.
        with (
            patched(stock, "log_info_on_rank0", _ignore),
            patched(get_context(), "_overrides_log", []),
        ):
            self._worker.apply_runtime_state(self._states[self.size])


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
