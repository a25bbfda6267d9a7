"""The worker with lookup or the governor. Without them, a decode step is SGLang's alone."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from sgl_eagle3.check import Finding
from sgl_eagle3.drafting.ngram import NgramProposer
from sgl_eagle3.drafting.ngram_drafter import NgramDrafter
from sgl_eagle3_srt.adaptive.draft_worker import AdaptiveDraftWorker
from sgl_eagle3_srt.adaptive.governor import Governor
from sgl_eagle3_srt.adaptive.memory import leaving_room_for_prefill
from sgl_eagle3_srt.adaptive.merger import DraftMerger, ngram_drafter_for
from sgl_eagle3_srt.adaptive.states import RuntimeStates, decoding
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.base.tp_group import RankFailure
from sgl_eagle3_srt.compat.hooks import Around, patched
from sgl_eagle3_srt.compat.protocols import Batch, StepResult
from sgl_eagle3_srt.speculative import fallback
from sgl_eagle3_srt.speculative.graph_runners import strands_memory
from sgl_eagle3_srt.speculative.worker import Eagle3Worker


class AdaptiveWorker(Eagle3Worker):
    draft_worker_cls = AdaptiveDraftWorker
    # A platform may put faster ones here.
    new_ngram_drafter: Callable[[NgramProposer, str], NgramDrafter] = staticmethod(
        ngram_drafter_for
    )
    fast_path_cls: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.draft_worker.worker = self
        self._fast_paths: dict[int, tuple[Any, Any]] = {}  # by steps, with the target's runner

    def alloc_memory_pool(self, *args: Any, **kwargs: Any) -> None:
        super().alloc_memory_pool(*args, **kwargs)
        drafter = None
        try:
            with self.group.sync_errors("lookup's tables"):
                drafter = self._allocate_lookup() if self.status.lookup else None
        except RankFailure as failure:
            drafter = None  # this rank may have had room where a peer had none
            self._go_without("lookup", "only the head drafts", failure)
        self.draft_worker.merger = DraftMerger(drafter)

    def _allocate_lookup(self) -> NgramDrafter:
        config, rows = self.target_worker.model_config, len(self.req_to_token_pool.req_to_token)
        proposer = NgramProposer(rows, config.context_len, config.vocab_size, self.device)
        drafter = self.new_ngram_drafter(proposer, self.device)
        drafter.compile(self.speculative_num_draft_tokens - 1, is_tree=self.topk > 1)
        return drafter

    def init_cuda_graphs(self) -> None:
        super().init_cuda_graphs()
        draft = self.draft_worker
        if not self.status.governor or draft.must_recapture:
            return
        try:
            with (
                self.group.sync_errors("the smaller draft sizes"),
                patched(draft, "may_run_eagerly", False),
                leaving_room_for_prefill(self.device, self.gpu_id),
            ):
                draft.governor = Governor(RuntimeStates(self), self.group)
                self.status.batches_by_size = draft.governor.steps_in
        except RankFailure as failure:
            draft.governor = None  # this rank may have had room where a peer had none
            self._go_without("governor", "drafting goes on under load", failure)
            if cap := self.status.cap_without_governor:  # the scheduler has yet to read it
                target = self.target_worker.model_runner
                target.max_running_requests = min(cap, target.max_running_requests)
            draft.must_recapture = strands_memory(failure)
            fallback.forget_graph_inputs()
        fallback.free_memory()

    def forward_batch_generation(self, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        draft, governor = self.draft_worker, self.draft_worker.governor
        if batch.forward_mode.is_extend():
            result = super().forward_batch_generation(batch, *args, **kwargs)
            draft.merger.start_texts(batch, result.next_token_ids)
            if governor:
                governor.after_prefill(batch, result)
            return result

        if governor:
            governor.before_decode(batch)
        draft.packing = None
        if (fast_path := self._fast_path()) and fast_path.takes(batch):
            result = fast_path.draft_and_verify(batch)
            draft.extend_or_postpone(fast_path.extend, batch, result)
            self.status.fast_path_steps += 1
        else:
            with contextlib.ExitStack() as draft.step:
                result = super().forward_batch_generation(batch, *args, **kwargs)
        draft.merger.note_accepted(batch, result)
        if governor:
            governor.after_decode(result)
        return result

    def verify(self, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        governor = self.draft_worker.governor
        decodes = governor and governor.states.decodes
        with decoding() if decodes else contextlib.nullcontext():
            return super().verify(batch, *args, **kwargs)

    def verify_lens(self, batch: Batch) -> Tensor | None:
        requested, packing = super().verify_lens(batch), self.draft_worker.packing
        if packing is None:
            return requested
        return packing.verify_lens if requested is None else requested.minimum(packing.verify_lens)

    def _stub_skipped_draft_extend(self, batch: Batch, result: StepResult) -> None:
        """In the head's topk, whichever the target verifies with."""
        with patched(self, "topk", self.draft_worker.topk):
            super()._stub_skipped_draft_extend(batch, result)

    def on_verify_complete_cpu(self, accepted: list[int], batch_size: int = 0) -> None:
        super().on_verify_complete_cpu(accepted, batch_size)
        if governor := self.draft_worker.governor:
            governor.on_step_end(accepted)

    def _go_without(self, feature: str, effect: str, failure: RankFailure) -> None:
        """The fault is ours, so the head serves on."""
        setattr(self.status, feature, False)
        message = "\n".join([f"--eagle3-{feature} is off, so {effect}", *failure.facts()])
        finding = Finding("not-steered", "warning", message, fallback.remedy_for(failure))
        fallback.report(self.status, self.group, [finding])

    def _fast_path(self) -> Any:
        """The platform's shorter way through a step in this size, if it has one."""
        steps = self.speculative_num_steps
        runner = self.target_worker.model_runner.decode_cuda_graph_runner
        if steps not in self._fast_paths or self._fast_paths[steps][0] is not runner:
            cls = self.fast_path_cls
            self._fast_paths[steps] = runner, cls and cls.of(self)
        return self._fast_paths[steps][1]


@Around("srt.speculative.spec_info.SpeculativeAlgorithm.create_worker", "server_args")
def choose_class(original: Any, algorithm: Any, server_args: Any) -> Any:
    worker, status = original(algorithm, server_args), status_of(server_args)
    is_adaptive = worker is Eagle3Worker and status and (status.lookup or status.governor)
    return AdaptiveWorker if is_adaptive else worker
