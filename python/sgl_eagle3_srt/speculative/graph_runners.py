"""The head's two graph runners: buffers are checked first, and all ranks capture in step."""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from sglang.srt.speculative import eagle_draft_cuda_graph_runner as stock_draft
from sglang.srt.speculative import eagle_draft_extend_cuda_graph_runner as stock_extend

from sgl_eagle3_srt.base.tp_group import RankFailure, TpGroup
from sgl_eagle3_srt.compat.hooks import patched
from sgl_eagle3_srt.models.validate import Widths, validate_buffer

WARM_UP = "warm-up"
_BUFFERS = "buffers"


class GuardedCapture:
    """Goes before an SGLang runner, whose constructor allocates and then calls `capture`."""

    phase: str
    stock_module: ModuleType
    eagle_worker: Any
    backend: Any

    def validate_buffers(self, widths: Widths) -> None:
        raise NotImplementedError

    def capture(self) -> None:
        group: TpGroup = self.eagle_worker.group
        backend = self.backend
        autotune = self.stock_module.maybe_flashinfer_autotune_speculative_draft

        def autotune_together(*args: Any, **kwargs: Any) -> None:
            group.vote()  # it runs the head, and so the model's collectives
            autotune(*args, **kwargs)

        try:
            with group.sync_errors(f"{self.phase} {_BUFFERS}"):
                if widths := self.eagle_worker.widths:
                    self.validate_buffers(widths)
            with (
                patched(self, "backend", _VotingBackend(backend, group, f"{self.phase} capture")),
                patched(
                    self.stock_module,
                    "maybe_flashinfer_autotune_speculative_draft",
                    autotune_together,
                ),
            ):
                super().capture()  # type: ignore[misc]
            group.vote()
        except Exception:
            backend.cleanup()
            raise

    def capture_one_shape(self, *args: Any, **kwargs: Any) -> None:
        # Planning attention and autotuning come before the head's first forward, and count with it.
        stage = self.backend.stage if self.backend.has_run else WARM_UP
        # Inside SGLang's capture context, whose exit is itself a collective.
        with self.eagle_worker.group.sync_errors(stage):
            super().capture_one_shape(*args, **kwargs)  # type: ignore[misc]


class _VotingBackend:
    """Votes before the model's collectives, and tells a head that cannot run from a bad graph."""

    def __init__(self, backend: Any, group: TpGroup, stage: str) -> None:
        self._backend, self._group = backend, group
        self.stage, self.has_run = stage, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def capture_one(self, key: object, forward: Callable[[], Any], **options: Any) -> None:
        self._group.vote()
        if not self.has_run:
            with self._group.sync_errors(WARM_UP):
                forward()
                if after_warm_up := options.get("post_warmup_hook"):
                    after_warm_up()
            self.has_run = True
        with self._group.sync_errors(self.stage):
            self._backend.capture_one(key, forward, **options)


def eager_would_fail_too(failure: RankFailure) -> bool:
    """A warm-up is an eager forward, at the largest batch: only memory excuses it."""
    return any(fault.stage == WARM_UP and not fault.out_of_memory for fault in failure.faults)


def strands_memory(failure: RankFailure) -> bool:
    """What a capture took stays in the pool that all graphs share, until the last one is gone."""
    return any(f.out_of_memory and not f.stage.endswith(_BUFFERS) for f in failure.faults)


class Eagle3DraftGraphRunner(GuardedCapture, stock_draft.EAGLEDraftCudaGraphRunner):
    """The graphs of the draft steps, whose input is the head's own state."""

    phase, stock_module = "draft", stock_draft

    def validate_buffers(self, widths: Widths) -> None:
        dtype = self.model_runner.dtype
        validate_buffer("hidden-state", self.buffers.hidden_states, widths.hidden, dtype)


class Eagle3DraftExtendGraphRunner(GuardedCapture, stock_extend.EAGLEDraftExtendCudaGraphRunner):
    """The graphs of draft extend, whose input is the target's taps."""

    phase, stock_module = "extend", stock_extend

    def __init__(self, eagle_worker: Any, **options: Any) -> None:
        # Stock reckons this width from the draft's config, and never asks the target.
        widths: Widths | None = eagle_worker.widths
        with (
            patched(stock_extend, "get_draft_input_from_target_hidden_dim", lambda _: widths.taps)
            if widths
            else contextlib.nullcontext()
        ):
            super().__init__(eagle_worker, **options)

    def validate_buffers(self, widths: Widths) -> None:
        buffers = self.buffers
        validate_buffer("hidden-state", buffers.hidden_states, widths.taps, self.model_runner.dtype)
        validate_buffer("logits", buffers.next_token_logits_buffer, widths.logits, torch.float32)
