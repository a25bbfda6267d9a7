"""SGLang's EAGLE worker, with every start-up stage checked and voted on. A step is SGLang's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.speculative import eagle_worker_common as stock_steps
from sglang.srt.speculative import eagle_worker_v2 as stock
from torch import Tensor

from sgl_eagle3.drafting.budget import cut_paths
from sgl_eagle3.drafting.device import to_device
from sgl_eagle3_srt.base.draft_trace import trace_of
from sgl_eagle3_srt.base.scope import wants_drafts
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.base.tp_group import RankFailure
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, patched
from sgl_eagle3_srt.compat.protocols import Batch
from sgl_eagle3_srt.models.validate import validate_head
from sgl_eagle3_srt.speculative import fallback, startup
from sgl_eagle3_srt.speculative.graph_runners import (
    Eagle3DraftExtendGraphRunner,
    Eagle3DraftGraphRunner,
    eager_would_fail_too,
    strands_memory,
)

_RUNNERS = {
    stock.EAGLEDraftCudaGraphRunner: Eagle3DraftGraphRunner,
    stock.EAGLEDraftExtendCudaGraphRunner: Eagle3DraftExtendGraphRunner,
}


class Eagle3DraftWorker(stock.EagleDraftWorker):
    may_run_eagerly = True  # whether a failed capture is this worker's to recover from
    must_recapture = False  # set by a capture whose memory only dropping every graph frees

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group, self.status = startup.current()
        target_runner = self.target_worker.model_runner
        self.widths = validate_head(self.draft_runner, target_runner, self.status.plan)

    def init_cuda_graphs(self) -> None:
        # SGLang's own prefill runner, where the device has one, takes the same step down.
        capture = self.draft_runner.init_prefill_cuda_graph
        guarded = functools.partial(self._or_eager, "prefill", "capture", capture)
        with patched(self.draft_runner, "init_prefill_cuda_graph", guarded):
            super().init_cuda_graphs()

    def drop_graphs(self) -> None:
        self.cuda_graph_runner = self.cuda_graph_runner_for_draft_extend = None
        self.draft_runner.prefill_cuda_graph_runner = None
        self.must_recapture = False

    def _capture_cuda_graphs(self) -> None:
        select = stock._select_spec_graph_runner_cls

        def select_ours(**choices: Any) -> Any:
            runner = select(**choices)
            return runner and functools.partial(self._build_runner, runner)

        with patched(stock, "_select_spec_graph_runner_cls", select_ours):
            super()._capture_cuda_graphs()

    def _build_runner(self, stock_cls: type, worker: Any) -> Any:
        if cls := _RUNNERS.get(stock_cls):
            runner, phase = self._or_eager(cls.phase, "buffers", cls, worker), cls.phase
        else:  # another device's own runner
            runner, phase = stock_cls(worker), stock_cls.__name__
        self.status.graphs.setdefault(phase, True)
        return runner

    def _or_eager(
        self, phase: str, step: str, capture: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """SGLang runs a phase eagerly when its runner is None."""
        if self.status.graphs.get(phase) is False:
            return None
        try:
            with self.group.sync_errors(f"{phase} {step}"):
                return capture(*args, **kwargs)
        except RankFailure as failure:
            fallback.forget_graph_inputs()
            if eager_would_fail_too(failure) or not self.may_run_eagerly:
                raise
            self.must_recapture |= strands_memory(failure)
            fallback.to_eager(self.status, self.group, phase, failure)
        if phase == "prefill":  # this rank may have captured where a peer failed
            self.draft_runner.prefill_cuda_graph_runner = None
        fallback.free_memory()
        return None


class Eagle3Worker(stock.EAGLEWorkerV2):
    draft_worker_cls = Eagle3DraftWorker

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.group, self.status = startup.current()
        with (
            self.group.sync_errors("load"),
            patched(stock, "EagleDraftWorker", self.draft_worker_cls),
        ):
            super().__init__(*args, **kwargs)

    def alloc_memory_pool(self, *args: Any, **kwargs: Any) -> None:
        with self.group.sync_errors("KV pool"):
            super().alloc_memory_pool(*args, **kwargs)

    def init_attention_backends(self) -> None:
        with self.group.sync_errors("attention backends"):
            super().init_attention_backends()

    def init_cuda_graphs(self) -> None:
        with self.group.sync_errors("graphs"):
            super().init_cuda_graphs()

    def verify_lens(self, batch: Batch) -> Tensor | None:
        """How many of each request's nodes count in this step, unless all do."""
        nodes = self.speculative_num_draft_tokens
        return requested_lens(batch, nodes) if nodes > 1 else None

    def verify(self, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        if (verify_lens := self.verify_lens(batch)) is None:
            return super().verify(batch, *args, **kwargs)
        with _accepting_within(verify_lens, self):
            result = super().verify(batch, *args, **kwargs)
        trace_of(result).verify_lens = verify_lens
        return result


@Around("srt.speculative.spec_info.SpeculativeAlgorithm.create_worker", "server_args")
def choose_class(original: Any, algorithm: Any, server_args: Any) -> Any:
    worker = original(algorithm, server_args)
    return Eagle3Worker if worker is stock.EAGLEWorkerV2 and status_of(server_args) else worker


def requested_lens(batch: Batch, nodes: int) -> Tensor | None:
    """The root alone for a request that wants no drafts. None, and no work, if all want them."""
    if all(map(wants_drafts, batch.reqs)):
        return None
    lens = [nodes if wants_drafts(request) else 1 for request in batch.reqs]
    return to_device(lens, batch.seq_lens.device)


@contextlib.contextmanager
def _accepting_within(verify_lens: Tensor, worker: Any) -> Iterator[None]:
    """After sampling, since SGLang's fused kernels accept a chain without reading its links."""
    sample = stock_steps.eagle_sample

    def sample_and_cut(trees: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        tokens, _, paths = sample(trees, *args, **kwargs)
        paths, counts = cut_paths(paths, verify_lens, trees.draft_token_num)
        return tokens, counts, paths

    with patched(stock_steps, "eagle_sample", sample_and_cut), versions.sampling_eagerly(worker):
        yield
