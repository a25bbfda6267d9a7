"""Gives plain decoding on SGLang's triton backend its whole sliding window.

GPT-OSS and Gemma report how many keys lie before the current token, and decoding counts the current
one among them. Prefill and verification are right, so this shows after a fallback to plain.
"""

from collections.abc import Callable
from typing import Any

from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.compat import versions


def correct_backend(
    original: Callable[..., None], backend: Any, model_runner: Any, *args: Any, **kwargs: Any
) -> None:
    original(backend, model_runner, *args, **kwargs)
    window = backend.sliding_window_size or 0
    whole = getattr(model_runner.model_config.hf_text_config, "sliding_window", None)
    is_ours = status_of(model_runner.server_args) is not None and not model_runner.is_draft_worker
    if not (is_ours and window > 0 and whole == window + 1):
        return

    def widened(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with versions.listing_one_more(backend, window):
                return method(*args, **kwargs)

        return call

    def widened_to_decode(plan: Callable[..., Any]) -> Callable[..., Any]:
        def call(forward_batch: Any, *args: Any, **kwargs: Any) -> Any:
            decodes = forward_batch.forward_mode.is_decode_or_idle()
            return (widened(plan) if decodes else plan)(forward_batch, *args, **kwargs)

        return call

    backend.init_cuda_graph_state = widened(backend.init_cuda_graph_state)
    for name in ("init_forward_metadata", "init_forward_metadata_out_graph"):
        setattr(backend, name, widened_to_decode(getattr(backend, name)))
