"""Runs the target in a step without drafts as a plain server does: as a decode.

SGLang would verify one token, which these backends do with their prefill kernels. Only the target's
forward changes, so sampling and the draft extend see the usual batch.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from sglang.srt.model_executor.forward_batch_info import (
    CaptureHiddenMode,
    ForwardBatch,
    ForwardMode,
)
from sglang.srt.speculative import eagle_worker_v2 as stock

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.patching import patched
from sgl_eagle3_srt.compat.tier import is_live

# fa3, fa4 and trtllm_mha verify a chain with the kernel that they decode with.
_BACKENDS = ("FlashInferAttnBackend", "TritonAttnBackend", "CpuAttentionBackend")


class DecodeRunner:
    """Goes before the platform's runner of the target, which would choose to verify."""

    capture_forward_mode = property(lambda _: ForwardMode.DECODE, lambda *_: None)
    capture_hidden_mode = property(lambda _: CaptureHiddenMode.FULL, lambda *_: None)

    def get_spec_info(self, *_: Any, **__: Any) -> None:
        return None


def can_decode(target: Any) -> bool:
    return (
        type(target.attn_backend).__name__ in _BACKENDS
        and (is_live("decode_window") or not target.sliding_window_size)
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
