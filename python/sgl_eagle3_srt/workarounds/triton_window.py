"""Corrects the sliding window of SGLang's triton backend, in decoding and in a tree."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sgl_eagle3.launch.settings import tree_window_switch
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, patched

_NO_WINDOW = -1


@Around("srt.layers.attention.triton_backend.TritonAttnBackend.__init__", "model_runner")
def correct_backend(
    original: Callable[..., None], backend: Any, model_runner: Any, *args: Any, **kwargs: Any
) -> None:
    """Around the constructor, so that a backend that needs no correction runs none of our code."""
    original(backend, model_runner, *args, **kwargs)
    window = backend.sliding_window_size or 0
    if window <= 0 or model_runner.is_draft_worker or status_of(model_runner.server_args) is None:
        return
    # A chain's slots are its depths, but the deterministic kernel misreads even a chain's mask.
    is_wrong = backend.topk > 1 or backend.enable_deterministic
    if is_wrong and tree_window_switch(model_runner.device):
        backend.forward_extend = _WindowByDepth(backend)
    if getattr(model_runner.model_config.hf_text_config, "sliding_window", None) == window + 1:
        _widen_for_decoding(backend, window)


def _widen_for_decoding(backend: Any, window: int) -> None:
    """GPT-OSS and Gemma report the keys before the current token; decoding counts it among them.

    Prefill and verification are right, so this shows after a fallback to plain.
    """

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


def windowed_masks(
    metadata: Any, window_indptr: Tensor, listed: int, window: int
) -> tuple[Tensor, Tensor]:
    """Each request's [nodes, its listed keys + nodes] mask, and where each one starts.

    A window layer lists at most `listed` cached keys, and a token sees `window` positions back.
    No shape depends on a tensor's values and none is read by the host, so a graph can capture it.
    """
    nodes, tree_masks = metadata.max_extend_len, metadata.custom_mask
    arange = functools.partial(torch.arange, device=tree_masks.device)
    node = arange(nodes)

    # SGLang's mask is [nodes, cached + nodes] for each request, with the tree in its last columns.
    cached = metadata.kv_indptr.diff()[:, None, None]
    cells = metadata.mask_indptr[:-1, None, None] + node[:, None] * (cached + nodes) + cached + node
    # Requests that only pad the batch may lie past its end.
    ancestors = tree_masks[cells.clamp(max=len(tree_masks) - 1)] != 0  # [requests, nodes, nodes]
    depth = ancestors.sum(-1) - 1

    sees_cached = depth[:, :, None] - arange(-listed, 0) <= window
    sees_nodes = ancestors & (depth[:, :, None] - depth[:, None, :] <= window)
    sees = torch.cat([sees_cached, sees_nodes], -1).flatten(1)

    # A short request lists fewer keys, and the kernel expects its rows to be that much narrower.
    widest = listed + nodes
    width = window_indptr.diff()[:, None] + nodes
    cell = arange(nodes * widest)
    source = cell + (cell // width + 1) * (widest - width)
    packed = sees.gather(1, source.clamp(max=len(cell) - 1))
    return packed.flatten(), arange(len(packed) + 1) * len(cell)


class _WindowByDepth:
    """Stands in for one backend's `forward_extend`, and places the window by a token's depth.

    The kernel counts a token's distance from a key by its slot in the batch, and in a tree most
    slots lie beyond their depth. So its window is turned off, and its mask gets the right one.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._stock = backend.forward_extend
        self._two_stage = _with(
            backend.extend_attention_fwd,
            sliding_window_size=_NO_WINDOW,
            skip_prefix_custom_mask=False,
        )
        self._unified = _with(backend.extend_attention_fwd_unified, sliding_window_size=_NO_WINDOW)
        self._first_layers: dict[int, int] = {}  # by window
        self._masks: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, *rest: Any, **kw: Any
    ) -> Tensor:
        attend = functools.partial(self._stock, q, k, v, layer, forward_batch, *rest, **kw)
        backend, window = self._backend, layer.sliding_window_size or _NO_WINDOW
        metadata = backend.forward_metadata
        verifies = forward_batch.forward_mode.is_target_verify()
        if window < 0 or not verifies or metadata.custom_mask is None:
            return attend()
        # Once in each forward, and inside it: metadata may be planned before the tree exists.
        if self._first_layers.setdefault(window, layer.layer_id) == layer.layer_id:
            indptr, listed = versions.window_kv_indptr(backend, layer), backend.sliding_window_size
            self._masks[window] = windowed_masks(metadata, indptr, listed, window)
        masks, starts = self._masks[window]
        corrected = replace(metadata, custom_mask=masks, mask_indptr=starts)
        with (
            patched(backend, "forward_metadata", corrected),
            patched(backend, "extend_attention_fwd", self._two_stage),
            patched(backend, "extend_attention_fwd_unified", self._unified),
        ):
            return attend()


def _with(kernel: Callable[..., None], **overrides: object) -> Callable[..., None]:
    return lambda *args, **kwargs: kernel(*args, **kwargs | overrides)
