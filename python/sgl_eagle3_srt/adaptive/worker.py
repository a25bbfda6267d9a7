"""The worker with lookup or the governor. Without them, a decode step is SGLang's alone."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.speculative import eagle_worker_v2 as stock
from torch import Tensor

from sgl_eagle3.check import Finding
from sgl_eagle3.drafting.dispatch import ngram_drafter_for
from sgl_eagle3.drafting.ngram import NgramProposer
from sgl_eagle3.drafting.ngram_drafter import NgramDrafter
from sgl_eagle3_srt.adaptive.deferred_extend import DeferredDraftExtend
from sgl_eagle3_srt.adaptive.memory import leaving_room_for_prefill
from sgl_eagle3_srt.adaptive.merger import DraftMerger, draft_ranked
from sgl_eagle3_srt.adaptive.switcher import RuntimeStateSwitcher
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.base.tp_group import RankFailure
from sgl_eagle3_srt.compat.patching import patched
from sgl_eagle3_srt.speculative import fallback
from sgl_eagle3_srt.speculative.guarded_capture import strands_memory
from sgl_eagle3_srt.speculative.worker import Eagle3DraftWorker, Eagle3Worker


class AdaptiveDraftWorker(Eagle3DraftWorker):
    merger: DraftMerger
    switcher: RuntimeStateSwitcher | None = None

    def draft_forward(self, forward_batch: Any, **options: Any) -> Any:
        draft = functools.partial(super().draft_forward, forward_batch, **options)
        return draft() if self.topk == 1 else draft_ranked(draft)

    def draft(self, batch: Any, **options: Any) -> Any:
        build = functools.partial(self.merger.build_verify_input, stock.build_eagle_verify_input)
        with patched(stock, "build_eagle_verify_input", build):
            return super().draft(batch, **options)

    def _draft_extend_for_prefill(
        self, batch: Any, taps: Tensor, tokens: Tensor, images: Tensor | None = None, **options: Any
    ) -> Any:
        self._deferred.write()
        if images is None and (switcher := self._resting()):
            self._deferred.write_prefill(batch, taps, tokens)
            return switcher.skip_prefill(batch, tokens)
        return super()._draft_extend_for_prefill(batch, taps, tokens, images, **options)

    def _draft_extend_for_decode(self, batch: Any, batch_result: Any, **options: Any) -> None:
        extend = functools.partial(super()._draft_extend_for_decode, **options)
        self.extend_or_postpone(extend, batch, batch_result)

    def extend_or_postpone(self, extend: Callable[..., None], batch: Any, result: Any) -> None:
        if switcher := self._resting():
            taps, tokens = result.logits_output.hidden_states, result.next_token_ids
            self._deferred.add(taps, tokens, batch.seq_lens, batch.out_cache_loc)
            switcher.skip_draft_extend(batch, result)
        else:
            self._deferred.write()
            extend(batch, result)

    def _resting(self) -> RuntimeStateSwitcher | None:
        """The switcher, if the next step drafts nothing and the head's KV can be written alone."""
        is_resting = self.switcher and self.switcher.stays_off and self._deferred.is_usable
        return self.switcher if is_resting else None

    @functools.cached_property
    def _deferred(self) -> DeferredDraftExtend:
        return DeferredDraftExtend(self.draft_runner)


class AdaptiveWorker(Eagle3Worker):
    draft_worker_cls = AdaptiveDraftWorker
    # A platform may put faster ones here.
    new_ngram_drafter: Callable[[NgramProposer, str], NgramDrafter] = staticmethod(
        ngram_drafter_for
    )
    fast_path_cls: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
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
        switcher = RuntimeStateSwitcher(self, self.group)
        try:
            with (
                self.group.sync_errors("the smaller draft sizes"),
                patched(draft, "may_run_eagerly", False),
                leaving_room_for_prefill(self.device, self.gpu_id),
            ):
                switcher.build_smaller_states()
        except RankFailure as failure:
            self._go_without("governor", "drafting goes on under load", failure)
            draft.must_recapture = strands_memory(failure)
            fallback.forget_graph_inputs()
            del switcher
        else:
            draft.switcher, self.status.batches_by_size = switcher, switcher.steps_in
        fallback.free_memory()

    def forward_batch_generation(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        switcher = self.draft_worker.switcher
        if batch.forward_mode.is_extend():
            result = super().forward_batch_generation(batch, *args, **kwargs)
            self.draft_worker.merger.start_texts(batch, result.next_token_ids)
            if switcher:
                switcher.after_prefill()
            return result

        if switcher:
            switcher.before_decode(len(batch.seq_lens))
        if (fast_path := self._fast_path()) and fast_path.takes(batch):
            result = fast_path.draft_and_verify(batch)
            self.draft_worker.extend_or_postpone(fast_path.extend, batch, result)
            self.status.fast_path_steps += 1
        else:
            result = super().forward_batch_generation(batch, *args, **kwargs)
        self.draft_worker.merger.note_accepted(batch, result)
        if switcher:
            switcher.after_decode(result)
        return result

    def verify(self, *args: Any, **kwargs: Any) -> Any:
        if self.speculative_num_steps:
            return super().verify(*args, **kwargs)
        run = functools.partial(_without_moving_the_path, stock.run_eagle_verify)
        with patched(stock, "run_eagle_verify", run):
            return super().verify(*args, **kwargs)

    def on_verify_complete_cpu(self, accepted: list[int], batch_size: int = 0) -> None:
        super().on_verify_complete_cpu(accepted, batch_size)
        if switcher := self.draft_worker.switcher:
            switcher.on_step_end(len(accepted))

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


def _without_moving_the_path(run_verify: Any, *args: Any, **options: Any) -> Any:
    """A root alone already lies where its tree's accepted path would be moved."""
    return run_verify(*args, **options | {"finalize_tree_path": False})


def choose_class(original: Any, algorithm: Any, server_args: Any) -> Any:
    worker, status = original(algorithm, server_args), status_of(server_args)
    is_adaptive = worker is Eagle3Worker and status and (status.lookup or status.governor)
    return AdaptiveWorker if is_adaptive else worker
