"""Puts the governor's choices into effect, through SGLang's adaptive runtime states."""

import time
from collections import Counter, deque
from types import SimpleNamespace
from typing import Any

from sglang.srt.runtime_context import get_context, get_spec
from sglang.srt.speculative import eagle_worker_v2 as stock
from torch import Tensor

from sgl_eagle3.drafting.policy import ZERO_STEPS, AdaptivePolicy, DraftSize, sizes_up_to
from sgl_eagle3.drafting.step_timer import StepTimer
from sgl_eagle3_srt.base.tp_group import TpGroup
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.patching import patched


class RuntimeStateSwitcher:
    """Switches down before a step, and up after one: more drafts need KV slots and a warm head."""

    def __init__(self, worker: Any, group: TpGroup) -> None:
        self._worker, self._group, self._status = worker, group, worker.status
        self.size = self._wanted = DraftSize(
            worker.speculative_num_steps, worker.speculative_num_draft_tokens
        )
        self.steps_in: Counter[DraftSize] = Counter()
        self._states = {self.size: _current_state(worker)}
        self._policy = AdaptivePolicy(sizes_up_to(self.size, worker.topk))
        self._timer = StepTimer()
        # The accepted nodes of each step in flight, on their way to the host.
        self._paths: deque[Tensor | None] = deque()

    def build_smaller_states(self) -> None:
        with versions.building_runtime_states(self._worker):
            for size in self._policy.sizes[:-1]:
                self._states[size] = self._worker.build_adaptive_runtime_state(*size)

    @property
    def stays_off(self) -> bool:
        return self._wanted == ZERO_STEPS

    def after_prefill(self) -> None:
        self._timer.prefill_launched()

    def before_decode(self, requests: int) -> None:
        sizes = self._policy.sizes
        self._policy.must_draft = self._status.needs_drafts
        chooses = self._group.rank == 0 and not self._status.is_paused
        chosen = sizes.index(self._policy.choose(requests) if chooses else ZERO_STEPS)
        self._wanted = sizes[self._group.broadcast(chosen)]
        if self._wanted < self.size:
            self._switch()

    def skip_draft_extend(self, batch: Any, result: Any) -> None:
        self._worker._stub_skipped_draft_extend(batch, result)

    def skip_prefill(self, batch: Any, first_tokens: Tensor) -> Any:
        """What the head's prefill would return, for a step that reads only the tokens."""
        state = stock.EagleDraftInput(
            bonus_tokens=first_tokens, num_tokens_per_req=1, num_tokens_for_logprob_per_req=1
        )
        self.skip_draft_extend(batch, SimpleNamespace(next_draft_input=state))
        return state

    def after_decode(self, result: Any) -> None:
        self.steps_in[self.size] += 1
        if self._group.rank == 0:
            drafted = self.size != ZERO_STEPS
            self._paths.append(
                result.accept_index.to("cpu", non_blocking=True) if drafted else None
            )
            warms_head = not (drafted or self.stays_off)
            self._timer.decode_launched(self.size, has_extra_work=warms_head)
        if self._wanted > self.size:
            self._switch()

    def on_step_end(self, requests: int) -> None:
        """SGLang has waited for the step's results, so its paths have arrived too."""
        if self._group.rank != 0:
            return
        (size, seconds), paths = (
            self._timer.decode_ended(time.perf_counter()),
            self._paths.popleft(),
        )
        hits = [0] * size.nodes
        for path in [] if paths is None else paths.tolist():
            for node in path:
                hits[node % size.nodes] += node >= 0
        self._policy.observe(size, requests, hits[1:], seconds)
        self._status.speedup = self._policy.speedup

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
