"""Penalties and min_new_tokens that count every token. SGLang 0.5.23 counts one for each step.

This reads each request's output and draft on the host. A GPU would have to wait for the draft, and
the overlap scheduler has the output a step late, so those keep SGLang's counts.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sgl_eagle3_srt.base.scope import speculates
from sgl_eagle3_srt.compat.patching import patched


def verify(
    original: Callable[..., Any], trees: Any, batch: Any, output: Any, *args: Any, **kwargs: Any
) -> Any:
    """Each node is penalised for the output and for the drafts that lead to it."""
    if not _is_recounted(batch):
        return original(trees, batch, output, *args, **kwargs)
    info, logits = batch.sampling_info, output.next_token_logits.unflatten(0, (len(batch.reqs), -1))
    for row, request in enumerate(batch.reqs):
        for node, drafted in _paths(trees, row):
            scores = logits[row, node]
            seen = _add_penalties(scores, request, [*request.output_ids, *drafted])
            lowered, scale = scores[seen], request.sampling_params.repetition_penalty
            scores[seen] = torch.where(lowered < 0, lowered * scale, lowered / scale)
    with (
        patched(info, "acc_additive_penalties", None),
        patched(info, "acc_scaling_penalties", None),
    ):
        return original(trees, batch, output, *args, **kwargs)


def mixed_chunk(
    original: Callable[..., Any], worker: Any, batch: Any, *args: Any, **kw: Any
) -> Any:
    """Running requests that join a prefill take their next token from the plain sampler."""
    if batch.forward_mode.is_mixed() and _is_recounted(batch):
        info = batch.sampling_info  # a copy for this forward alone
        for row, request in enumerate(batch.reqs):
            additive = info.acc_additive_penalties[row].zero_()
            seen = _add_penalties(additive, request, list(request.output_ids))
            if info.acc_scaling_penalties is not None:
                info.acc_scaling_penalties[row, seen] = request.sampling_params.repetition_penalty
    return original(worker, batch, *args, **kw)


def _is_recounted(batch: Any) -> bool:
    if batch.enable_overlap or batch.forward_mode.is_idle():
        return False
    penalties = batch.sampling_info.acc_additive_penalties
    return penalties is not None and penalties.is_cpu and speculates()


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


def _add_penalties(logits: Tensor, request: Any, output: list[int]) -> Tensor:
    """All but the repetition penalty, which scales the result. Returns the tokens to scale."""
    settings = request.sampling_params
    seen: Tensor
    seen, counts = torch.tensor(output, dtype=torch.long).unique(return_counts=True)
    logits[seen] -= settings.frequency_penalty * counts + settings.presence_penalty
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
    return seen
