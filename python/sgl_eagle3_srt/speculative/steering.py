"""The worker with lookup or the governor. Without them, a decode step is SGLang's alone."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.platforms import current_platform
from sglang.srt.speculative import eagle_worker_v2 as stock

from sgl_eagle3.drafting.governor import OFF
from sgl_eagle3.drafting.lookup import Lookup
from sgl_eagle3_srt.rebinding import rebound
from sgl_eagle3_srt.speculative import fallback
from sgl_eagle3_srt.speculative.backlog import Backlog
from sgl_eagle3_srt.speculative.gearbox import Gearbox
from sgl_eagle3_srt.speculative.grafting import Grafter, draft_ranked
from sgl_eagle3_srt.speculative.head_watch import HeadWatch
from sgl_eagle3_srt.speculative.ranks import Outvoted
from sgl_eagle3_srt.speculative.worker import Eagle3DraftWorker, Eagle3Worker
from sgl_eagle3_srt.status import status_of


class SteeredDraftWorker(Eagle3DraftWorker):
    grafter: Grafter
    gearbox: Gearbox | None = None

    def draft_forward(self, forward_batch: Any, **options: Any) -> Any:
        draft = functools.partial(super().draft_forward, forward_batch, **options)
        return draft() if self.topk == 1 else draft_ranked(draft)

    def draft(self, batch: Any, **options: Any) -> Any:
        build = functools.partial(self.grafter.build_verify_input, stock.build_eagle_verify_input)
        with rebound(stock, "build_eagle_verify_input", build):
            return super().draft(batch, **options)

    def _draft_extend_for_prefill(self, *args: Any, **options: Any) -> Any:
        self._backlog.write()
        return super()._draft_extend_for_prefill(*args, **options)

    def _draft_extend_for_decode(self, batch: Any, batch_result: Any, **options: Any) -> None:
        extend = functools.partial(super()._draft_extend_for_decode, **options)
        self.extend_or_postpone(extend, batch, batch_result)

    def extend_or_postpone(self, extend: Callable[..., None], batch: Any, result: Any) -> None:
        if self.gearbox and self.gearbox.stays_off and self._backlog.is_usable:
            taps, tokens = result.logits_output.hidden_states, result.next_token_ids
            self._backlog.add(taps, tokens, batch.seq_lens, batch.out_cache_loc)
            self.gearbox.skip_draft_extend(batch, result)
        else:
            self._backlog.write()
            extend(batch, result)

    @functools.cached_property
    def _backlog(self) -> Backlog:
        return Backlog(self.draft_runner)


class SteeredWorker(Eagle3Worker):
    draft_worker_cls = SteeredDraftWorker

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._watch = HeadWatch()
        self._direct_steps: dict[int, tuple[Any, Any]] = {}  # by steps, with the target's runner

    def alloc_memory_pool(self, *args: Any, **kwargs: Any) -> None:
        super().alloc_memory_pool(*args, **kwargs)
        with self.ranks.together("lookup"):
            config, rows = self.target_worker.model_config, len(self.req_to_token_pool.req_to_token)
            sizes = (rows, config.context_len, config.vocab_size)
            lookup = Lookup(*sizes, self.device) if self.status.lookup else None
            self.draft_worker.grafter = Grafter(lookup, self.device)

    def init_cuda_graphs(self) -> None:
        super().init_cuda_graphs()
        if not self.status.governor:
            return
        gearbox = Gearbox(self, self.ranks)
        try:
            with self.ranks.together("the governor's graphs"):
                gearbox.build_lower_gears()
        except Outvoted as outvoted:
            fallback.to_ungoverned(self.status, self.ranks, outvoted)
            del gearbox
        else:
            self.draft_worker.gearbox, self.status.steps_in_gear = gearbox, gearbox.steps_in
        fallback.free_memory()

    def forward_batch_generation(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        gearbox = self.draft_worker.gearbox
        if batch.forward_mode.is_extend():
            result = super().forward_batch_generation(batch, *args, **kwargs)
            self.draft_worker.grafter.start_texts(batch, result.next_token_ids)
            if gearbox:
                gearbox.before_prefill()
            return result

        if gearbox:
            gearbox.before_decode(len(batch.seq_lens))
        head_state = batch.spec_info
        if (direct := self._direct_step()) and direct.takes(batch):
            result = direct.draft_and_verify(batch)
            self.draft_worker.extend_or_postpone(direct.extend, batch, result)
            self.status.direct_steps += 1
        else:
            result = super().forward_batch_generation(batch, *args, **kwargs)
        self.draft_worker.grafter.note_accepted(batch, result)
        if self._watch.is_watching and not (gearbox and gearbox.gear == OFF):
            self._watch_head(head_state, result)
        if gearbox:
            gearbox.after_decode(result)
        return result

    def verify(self, *args: Any, **kwargs: Any) -> Any:
        if self.speculative_num_steps:
            return super().verify(*args, **kwargs)
        run = functools.partial(_without_moving_the_path, stock.run_eagle_verify)
        with rebound(stock, "run_eagle_verify", run):
            return super().verify(*args, **kwargs)

    def on_verify_complete_cpu(self, accepted: list[int], batch_size: int = 0) -> None:
        super().on_verify_complete_cpu(accepted, batch_size)
        if gearbox := self.draft_worker.gearbox:
            gearbox.on_step_end(len(accepted))

    def _direct_step(self) -> Any:
        """The platform's shorter way through a step in this gear, if it has one."""
        steps = self.speculative_num_steps
        runner = self.target_worker.model_runner.decode_cuda_graph_runner
        if steps not in self._direct_steps or self._direct_steps[steps][0] is not runner:
            cls = getattr(current_platform, "direct_step_cls", None)
            self._direct_steps[steps] = runner, cls and cls.of(self)
        return self._direct_steps[steps][1]

    def _watch_head(self, head_state: Any, result: Any) -> None:
        guesses, target_ids = head_state.topk_index[:, 0], self.draft_worker.hot_token_id
        guesses = guesses if target_ids is None else target_ids[guesses]
        if finding := self._watch.observe(
            guesses, result.next_token_ids.view(len(guesses), -1)[:, 0]
        ):
            fallback.report(self.status, self.ranks, [finding])


def _without_moving_the_path(run_verify: Any, *args: Any, **options: Any) -> Any:
    """A root alone already lies where its tree's accepted path would be moved."""
    return run_verify(*args, **options | {"finalize_tree_path": False})


def choose_class(original: Any, algorithm: Any, server_args: Any) -> Any:
    worker, status = original(algorithm, server_args), status_of(server_args)
    if worker is not stock.EAGLEWorkerV2 or status is None:
        return worker
    return SteeredWorker if status.lookup or status.governor else Eagle3Worker
