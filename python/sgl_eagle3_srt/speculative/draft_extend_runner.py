"""The graphs of draft extend, whose input is the target's taps."""

import contextlib
from typing import Any

import torch
from sglang.srt.speculative import eagle_draft_extend_cuda_graph_runner as stock

from sgl_eagle3_srt.compat.patching import patched
from sgl_eagle3_srt.models.validate import Widths, validate_buffer
from sgl_eagle3_srt.speculative.guarded_capture import GuardedCapture


class Eagle3DraftExtendGraphRunner(GuardedCapture, stock.EAGLEDraftExtendCudaGraphRunner):
    phase, stock_module = "extend", stock

    def __init__(self, eagle_worker: Any, **options: Any) -> None:
        # Stock reckons this width from the draft's config, and never asks the target.
        widths: Widths | None = eagle_worker.widths
        with (
            patched(stock, "get_draft_input_from_target_hidden_dim", lambda _: widths.taps)
            if widths
            else contextlib.nullcontext()
        ):
            super().__init__(eagle_worker, **options)

    def validate_buffers(self, widths: Widths) -> None:
        buffers = self.buffers
        validate_buffer("hidden-state", buffers.hidden_states, widths.taps, self.model_runner.dtype)
        validate_buffer("logits", buffers.next_token_logits_buffer, widths.logits, torch.float32)
