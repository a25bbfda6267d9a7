"""Penalties and min_p in verification, which SGLang 0.5.23 approximates and ignores.

This reads each request's output on the host, which a GPU's overlap scheduler has a step late.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.runtime_context import get_server_args
from sglang.srt.speculative import eagle_utils
from torch import Tensor

from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.compat.patching import patched
from sgl_eagle3_srt.cpu.shortcuts import with_vector_argmax

_SAMPLERS = ("tree_speculative_sampling_target_only", "chain_speculative_sampling_triton")


def verify(
    original: Callable[..., Any], trees: Any, batch: Any, output: Any, *args: Any, **kwargs: Any
) -> Any:
    info = batch.sampling_info
    is_ours = status_of(get_server_args()) and not batch.forward_mode.is_idle()
    with contextlib.ExitStack() as exact:
        if is_ours and info.acc_additive_penalties is not None and not batch.enable_overlap:
            logits = output.next_token_logits.unflatten(0, (len(batch.reqs), -1))
            for row, request in enumerate(batch.reqs):
                for node, drafted in _paths(trees, row):
                    _penalize(logits[row, node], request, [*request.output_ids, *drafted])
            exact.enter_context(patched(info, "acc_additive_penalties", None))
            exact.enter_context(patched(info, "acc_scaling_penalties", None))
        for name in _SAMPLERS if is_ours and info.need_min_p_sampling else ():
            sample = functools.partial(_above_min_p, getattr(eagle_utils, name), info.min_ps)
            exact.enter_context(patched(eagle_utils, name, sample))
        return with_vector_argmax(original, trees, batch, output, *args, **kwargs)


def _paths(trees: Any, row: int) -> Iterator[tuple[int, list[int]]]:
    """Each node, with the drafts that lead to it. The root is the last token of the output."""
    tokens = trees.draft_token.view(-1, trees.draft_token_num)[row].tolist()
    children = trees.retrieve_next_token[row].tolist()
    siblings = trees.retrieve_next_sibling[row].tolist()
    waiting: list[tuple[int, list[int]]] = [(0, [])]
    while waiting:
        node, drafted = waiting.pop()
        yield node, drafted
        child = children[node]
        while child >= 0:
            waiting.append((child, [*drafted, tokens[child]]))
            child = siblings[child]


def _penalize(logits: Tensor, request: Any, output: list[int]) -> None:
    settings = request.sampling_params
    seen, counts = torch.tensor(output).unique(return_counts=True)
    lowered = logits[seen] - (settings.frequency_penalty * counts + settings.presence_penalty)
    scale = settings.repetition_penalty
    logits[seen] = torch.where(lowered < 0, lowered * scale, lowered / scale)
    if len(output) < settings.min_new_tokens:
        tokenizer = request.tokenizer
        stops = (
            settings.stop_token_ids,
            request.eos_token_ids,
            tokenizer.additional_stop_token_ids,
            [tokenizer.eos_token_id],
        )
        tokens = {token for some in stops for token in some or () if token is not None}
        logits[[token for token in tokens if token < len(logits)]] = -torch.inf


def _above_min_p(
    sample: Callable[..., None], min_ps: Tensor, *, target_probs: Tensor, **arguments: Any
) -> None:
    floor = target_probs.amax(-1, keepdim=True) * min_ps[:, None, None]
    kept = target_probs * (target_probs >= floor)
    sample(target_probs=kept / kept.sum(-1, keepdim=True), **arguments)
