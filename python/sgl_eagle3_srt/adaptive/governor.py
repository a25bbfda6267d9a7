"""Puts the policy's choices into effect, step by step, and tells it how each step went."""

from collections import Counter, deque
from collections.abc import Callable

import numpy as np
from torch import Tensor

from sgl_eagle3.drafting.budget import verify_lens_within
from sgl_eagle3.drafting.device import Stopwatch
from sgl_eagle3.drafting.policy import AdaptivePolicy, Step
from sgl_eagle3.drafting.sizes import NO_DRAFTS, Choice, DraftSize
from sgl_eagle3_srt.adaptive.states import RuntimeStates
from sgl_eagle3_srt.base.draft_trace import DraftTrace, trace_of
from sgl_eagle3_srt.base.scope import wants_drafts
from sgl_eagle3_srt.base.tp_group import TpGroup
from sgl_eagle3_srt.compat.protocols import Batch, StepResult
from sgl_eagle3_srt.speculative.worker import requested_lens


class Governor:
    """Switches down before a step, and up after one: more drafts need KV slots and a warm head."""

    def __init__(self, states: RuntimeStates, group: TpGroup) -> None:
        self.states, self._group = states, group
        self._ladder = states.ladder
        self.size = self._wanted = self._ladder.sizes[-1]
        self.tokens = 0  # the budget of the step under way
        self.steps_in: Counter[DraftSize] = Counter()
        self.is_paused = False
        self.policy = AdaptivePolicy(self._ladder)
        self._stopwatch: Stopwatch | None = None
        self._is_declined = False  # no request of the step wants drafts, so it teaches nothing
        self._chances: Tensor | None = None
        self._in_flight: deque[tuple[Choice, DraftTrace, Stopwatch | None] | None] = deque()
        self._announced: Callable[[], list[int]] = lambda: [0, 1, 1]

    @property
    def head_rests(self) -> bool:
        """In the next step."""
        return self._wanted.steps == 0 or self.policy.is_blank

    @property
    def drafts_short(self) -> bool:
        """With the head's first choice at most, which takes no draft graph."""
        return self.size.steps <= 1 and self.size != self._ladder.sizes[-1]

    def after_prefill(self, batch: Batch, result: StepResult) -> None:
        if not result.can_run_cuda_graph:
            self.policy.observe_eager_prefill(len(batch.reqs) - len(batch.decoding_reqs or ()))

    def before_decode(self, batch: Batch) -> None:
        requests = len(batch.reqs)
        self._is_declined = not any(map(wants_drafts, batch.reqs))
        if self.is_paused or self._is_declined:
            self._wanted, tokens = NO_DRAFTS, requests
        else:
            self._wanted, tokens = self._choose(requests)
        if self._wanted.fits_in(self.size):
            self._switch()
        budgets = self._ladder.budgets(self.size, requests)
        self.tokens = min(budgets, key=lambda budget: abs(budget - tokens))
        # A step that wakes the head, or puts it to rest, is not typical of its size.
        if self._group.rank == 0 and self.head_rests == (self.size.steps == 0):
            self._stopwatch = Stopwatch(batch.seq_lens.device.type)

    def spend(self, batch: Batch, chances: Tensor) -> Tensor | None:
        """Each request's verified length, unless the budget covers the whole draft."""
        if (requested := requested_lens(batch, self.size.nodes)) is not None:
            chances = chances * (requested > 1)[:, None]
        self._chances = chances
        if chances.is_cpu and self._group.count == 1:
            self.tokens = self.policy.budget(Choice(self.size, self.tokens), chances.numpy())
        is_whole = self.tokens == len(chances) * self.size.nodes
        return None if is_whole else verify_lens_within(self.tokens, chances)

    def after_decode(self, result: StepResult) -> None:
        self.steps_in[self.size] += 1
        if self._stopwatch:
            self._stopwatch.stop()
        if self._group.rank == 0:
            trace = trace_of(result)
            trace.chances = self._chances
            step = Choice(self.size, self.tokens), trace, self._stopwatch
            self._in_flight.append(None if self._is_declined else step)
        self._chances = self._stopwatch = None
        self._switch()

    def on_step_end(self, accepted: list[int]) -> None:
        """SGLang has waited for the step's results, so its trace has arrived too."""
        if self._group.rank != 0 or not (step := self._in_flight.popleft()):
            return
        choice, trace, stopwatch = step
        chances = None if trace.chances is None else np.asarray(trace.chances)
        seconds = stopwatch.seconds if stopwatch else None
        self.policy.observe(Step(choice, len(accepted), sum(accepted), chances, seconds))

    def _choose(self, requests: int) -> Choice:
        """Several ranks take what rank 0 chose a step ago, so that none waits for its word."""
        if self._group.count == 1:
            return self.policy.choose(requests)
        sizes, (index, tokens, earlier_requests) = self._ladder.sizes, self._announced()
        size, budget = self.policy.choose(requests) if self._group.rank == 0 else (NO_DRAFTS, 0)
        self._announced = self._group.start_broadcast([sizes.index(size), budget, requests])
        return Choice(sizes[index], tokens * requests // earlier_requests)

    def _switch(self) -> None:
        self.size = self._wanted
        self.states.apply(self.size)
