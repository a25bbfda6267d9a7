"""The graphs of the draft steps, whose input is the head's own state."""

from sglang.srt.speculative import eagle_draft_cuda_graph_runner as stock

from sgl_eagle3_srt.models.validate import Widths, validate_buffer
from sgl_eagle3_srt.speculative.guarded_capture import GuardedCapture


class Eagle3DraftGraphRunner(GuardedCapture, stock.EAGLEDraftCudaGraphRunner):
    phase, stock_module = "draft", stock

    def validate_buffers(self, widths: Widths) -> None:
        dtype = self.model_runner.dtype
        validate_buffer("hidden-state", self.buffers.hidden_states, widths.hidden, dtype)
