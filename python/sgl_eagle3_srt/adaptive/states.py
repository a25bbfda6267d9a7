"""The graphs and backends of each draft size, as SGLang's adaptive runtime states."""

import contextlib
from collections.abc import Iterator
from typing import Any

from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.runtime_context import get_context, get_spec
from sglang.srt.speculative import eagle_worker_v2 as stock

from sgl_eagle3.drafting.sizes import NO_DRAFTS, DraftSize, Ladder
from sgl_eagle3_srt.adaptive.ragged import RaggedVerifier, ragged_graphs_for
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import patched
from sgl_eagle3_srt.compat.tier import is_live

# fa3, fa4 and trtllm_mha verify a chain with the kernel that they decode with.
_DECODING_BACKENDS = ("FlashInferAttnBackend", "TritonAttnBackend", "CpuAttentionBackend")


class RuntimeStates:
    """Builds all of them. The sizes of the full width share the launch's own."""

    def __init__(self, worker: Any) -> None:
        self._worker, target = worker, worker.target_worker.model_runner
        self._full = self._applied = DraftSize(
            worker.speculative_num_steps, worker.speculative_num_draft_tokens
        )
        self._tree_topk = worker.topk
        # A recurrent layer's states are laid out for the launch's topk.
        self._chain_topk = worker.topk if mambaish_config(target.model_config) else 1
        batches = getattr(target.decode_cuda_graph_runner, "capture_bs", ())
        graphs = ragged_graphs_for(worker)
        self.ladder = Ladder.up_to(self._full, worker.topk, batches, graphs, worker.status.lookup)
        self._states = {self._full: _current_state(worker)}
        self._can_decode = can_decode(target)
        for size in self.ladder.sizes:
            if size.nodes < self._full.nodes:
                self._states[size] = self._build(size)
        self.ragged: RaggedVerifier | None = None
        if graphs and self.ladder.ragged_sizes:
            topk = worker.topk if graphs.take_full_size else 1
            with _verifying_with(topk):
                self.ragged = RaggedVerifier(worker, graphs, topk)

    @property
    def one_token_extend(self) -> Any:
        """The runner of the draft extend in a step without drafts."""
        return self._states[NO_DRAFTS].cuda_graph_runner_for_draft_extend

    @property
    def decodes(self) -> bool:
        """Whether the target decodes now. Graphs that a weight update has recaptured verify."""
        runner = self._worker.target_worker.model_runner.decode_cuda_graph_runner
        is_eager = runner is None and self._can_decode and self._applied == NO_DRAFTS
        return is_eager or isinstance(runner, DecodeRunner)

    def apply(self, size: DraftSize) -> None:
        size = size if size in self._states else self._full
        if size == self._applied:
            return
        self._states[self._applied] = _current_state(self._worker)  # a weight update may recapture
        self._applied, self._worker.topk = size, self._topk_of(size)
        with _unlogged():
            self._worker.apply_runtime_state(self._states[size])

    def _build(self, size: DraftSize) -> Any:
        worker = self._worker
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(_verifying_with(self._topk_of(size)))
            contexts.enter_context(versions.building_runtime_states(worker))
            if size == NO_DRAFTS and self._can_decode:
                target = worker.target_worker.model_runner
                contexts.enter_context(capturing_decodes(target))
            return worker.build_adaptive_runtime_state(*size)

    def _topk_of(self, size: DraftSize) -> int:
        """The target's. A chain takes a backend's plain path, where a tree takes a slower one."""
        return self._chain_topk if size.nodes <= 2 and size != self._full else self._tree_topk


@contextlib.contextmanager
def _verifying_with(topk: int) -> Iterator[None]:
    """Attention backends read it when they are built. The head keeps the launch's."""
    launched = get_spec().speculative_eagle_topk
    with _unlogged():
        get_context().override("sgl_eagle3", speculative_eagle_topk=topk)
    try:
        yield
    finally:
        with _unlogged():
            get_context().override("sgl_eagle3", speculative_eagle_topk=launched)


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """SGLang would log each switch, and add it to a list that only grows."""
    with (
        patched(stock, "log_info_on_rank0", lambda *_: None),
        patched(get_context(), "_overrides_log", []),
    ):
        yield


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


class DecodeRunner:
    """Goes before the platform's runner of the target, so that a step without drafts decodes.

    SGLang would verify one token, which some backends do with their prefill kernels. Only the
    target's forward changes, so sampling and the draft extend see the usual batch.
    """

    capture_forward_mode = property(lambda _: ForwardMode.DECODE, lambda *_: None)
    capture_hidden_mode = property(lambda _: CaptureHiddenMode.FULL, lambda *_: None)

    def get_spec_info(self, *_: Any, **__: Any) -> None:
        return None


def can_decode(target: Any) -> bool:
    return (
        type(target.attn_backend).__name__ in _DECODING_BACKENDS
        and (is_live("triton_window") or not target.sliding_window_size)
        and not (target.ngram_embedding_manager.enabled or versions.translates_kv_slots(target))
    )


@contextlib.contextmanager
def capturing_decodes(target: Any) -> Iterator[None]:
    select, targets = stock._select_spec_graph_runner_cls, type(target.decode_cuda_graph_runner)

    def select_decoding(**choices: Any) -> Any:
        runner = select(**choices)
        return type("DecodeRunner", (DecodeRunner, runner), {}) if runner is targets else runner

    with patched(stock, "_select_spec_graph_runner_cls", select_decoding):
        yield


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Around a verification of one token for each request."""
    build = ForwardBatch.init_new

    def build_decode(*args: Any, **kwargs: Any) -> Any:
        batch = build(*args, **kwargs)
        batch.forward_mode, batch.spec_info = ForwardMode.DECODE, None
        batch.seq_lens = batch.seq_lens + 1  # a decode counts its own token
        if batch.seq_lens_cpu is not None:
            batch.seq_lens_cpu = batch.seq_lens_cpu + 1
            batch.seq_lens_sum += batch.batch_size
        return batch

    with patched(ForwardBatch, "init_new", build_decode):
        yield
