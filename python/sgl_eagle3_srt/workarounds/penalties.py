"""Penalties and min_new_tokens, counted from each request's whole output and its drafts.

No shape depends on a draft and the host reads none, so a device is never waited for.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgl_eagle3.drafting.device import to_device
from sgl_eagle3_srt.compat.protocols import Request


def penalize(logits: Tensor, requests: Sequence[Request], trees: Any = None) -> None:
    """In place. There is one row for each request, or for each node of its tree."""
    logits = logits.unflatten(0, (len(requests), -1))  # [requests, nodes, vocabulary]
    nodes, vocabulary, device = logits.shape[1], logits.shape[2], logits.device
    settings = [request.sampling_params for request in requests]
    strengths = [(s.frequency_penalty, s.presence_penalty, s.repetition_penalty) for s in settings]
    frequency, presence, repetition = to_device(strengths, device).T[:, :, None, None]
    outputs = [
        () if strength == (0, 0, 1) else request.output_ids
        for request, strength in zip(requests, strengths, strict=True)
    ]
    tokens, is_output = _padded(outputs, device)
    totals = torch.zeros(len(requests), vocabulary, device=device)
    totals.scatter_add_(1, tokens, is_output.float())

    drafted, depths = totals.new_zeros(()), totals.new_zeros(1, 1)
    if nodes > 1:
        # The root is the output's last token, so only the other nodes are drafts.
        drafts, paths = trees.draft_token.view(-1, nodes)[:, 1:], _paths(trees)[:, :, 1:]
        tokens = torch.cat([tokens, drafts], 1)
        drafted, depths = paths @ (drafts[:, :, None] == tokens[:, None]).float(), paths.sum(2)
    counts = totals.gather(1, tokens)[:, None] + drafted
    # A token that is listed twice gets the same score both times.
    columns = tokens[:, None].expand_as(counts)
    scores = logits.gather(2, columns)
    lowered = scores - (frequency * counts + presence)
    # Last, as on 1.0.1. A plain 0.5.23 applies it first or last, by chance at each launch.
    scaled = torch.where(lowered < 0, lowered * repetition, lowered / repetition)
    logits.scatter_(2, columns, torch.where(counts > 0, scaled.to(scores.dtype), scores))

    owed = [r.sampling_params.min_new_tokens - len(r.output_ids) for r in requests]
    if max(owed) > 0:
        lists = [
            _stops(r, vocabulary) if n > 0 else () for r, n in zip(requests, owed, strict=True)
        ]
        stops, is_stop = _padded(lists, device)
        is_early = depths < to_device(owed, device)[:, None]
        bans = torch.where(is_early[:, :, None] & is_stop[:, None], -torch.inf, 0)
        logits.scatter_add_(2, stops[:, None].expand_as(bans), bans.to(logits.dtype))


def _padded(lists: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens, and which of them are no padding."""
    table = np.full((len(lists), max(map(len, lists))), -1, np.int64)
    for row, tokens in zip(table, lists, strict=True):
        row[: len(tokens)] = tokens
    sent = to_device(table, device)
    return sent.clamp(min=0), sent >= 0


def _paths(trees: Any) -> Tensor:
    """[requests, nodes, nodes]: 1 at each node's ancestors, and at the node itself."""
    node = torch.arange(trees.draft_token_num, device=trees.draft_token.device)
    first_child = (trees.retrieve_next_token[:, :, None] == node).float()
    next_sibling = (trees.retrieve_next_sibling[:, :, None] == node).float()
    return _reachable(first_child @ _reachable(next_sibling)).mT


def _reachable(links: Tensor) -> Tensor:
    nodes = links.shape[1]
    reached = links + torch.eye(nodes, device=links.device)
    for _ in range((nodes - 1).bit_length()):
        reached = (reached @ reached).clamp(max=1)
    return reached


def _stops(request: Request, vocabulary: int) -> list[int]:
    tokenizer = request.tokenizer
    kinds = (
        request.sampling_params.stop_token_ids,
        request.eos_token_ids,
        tokenizer.additional_stop_token_ids,
        [tokenizer.eos_token_id],
    )
    return [t for kind in kinds for t in kind or () if t is not None and 0 <= t < vocabulary]
