"""SGLang's EAGLE worker, with every start-up stage checked and voted on. Decoding is untouched."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.speculative import eagle_worker_v2 as stock

from sgl_eagle3_srt.speculative import fallback, fit, startup
from sgl_eagle3_srt.speculative.draft_extend_runner import Eagle3DraftExtendGraphRunner
from sgl_eagle3_srt.speculative.draft_runner import Eagle3DraftGraphRunner
from sgl_eagle3_srt.speculative.guarded_capture import eager_would_fail_too
from sgl_eagle3_srt.speculative.ranks import Outvoted
from sgl_eagle3_srt.speculative.rebinding import rebound
from sgl_eagle3_srt.status import status_of

_RUNNERS = {
    stock.EAGLEDraftCudaGraphRunner: Eagle3DraftGraphRunner,
    stock.EAGLEDraftExtendCudaGraphRunner: Eagle3DraftExtendGraphRunner,
}


class Eagle3DraftWorker(stock.EagleDraftWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.ranks, self.status = startup.current()
        target_runner = self.target_worker.model_runner
        self.widths = fit.hold_head(self.draft_runner, target_runner, self.status.plan)

    def _capture_cuda_graphs(self) -> None:
        select = stock._select_spec_graph_runner_cls

        def select_ours(**choices: Any) -> Any:
            runner = select(**choices)
            return runner and functools.partial(self._capture_or_eager, runner)

        with rebound(stock, "_select_spec_graph_runner_cls", select_ours):
            super()._capture_cuda_graphs()

    def _capture_or_eager(self, stock_runner: type, worker: Any) -> Any:
        """SGLang runs a phase eagerly when its runner is None."""
        runner_cls = _RUNNERS.get(stock_runner)
        if runner_cls is None:  # another device's own runner
            self.status.graphs[stock_runner.__name__] = True
            return stock_runner(worker)
        phase = runner_cls.phase
        try:
            with self.ranks.together(f"{phase} buffers"):
                runner = runner_cls(worker)
        except Outvoted as outvoted:
            if eager_would_fail_too(outvoted):
                raise
            fallback.to_eager(self.status, self.ranks, phase, outvoted)
        else:
            self.status.graphs.setdefault(phase, True)
            return runner
        fallback.free_memory()
        return None


class Eagle3Worker(stock.EAGLEWorkerV2):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.ranks, _ = startup.current()
        with self.ranks.together("load"), rebound(stock, "EagleDraftWorker", Eagle3DraftWorker):
            super().__init__(*args, **kwargs)

    def alloc_memory_pool(self, *args: Any, **kwargs: Any) -> None:
        with self.ranks.together("KV pool"):
            super().alloc_memory_pool(*args, **kwargs)

    def init_attention_backends(self) -> None:
        with self.ranks.together("attention backends"):
            super().init_attention_backends()

    def init_cuda_graphs(self) -> None:
        with self.ranks.together("graphs"):
            super().init_cuda_graphs()


def choose_class(original: Callable[..., type], algorithm: Any, server_args: Any) -> type:
    worker = original(algorithm, server_args)
    return Eagle3Worker if worker is stock.EAGLEWorkerV2 and status_of(server_args) else worker
