"""Draws tokens under top-k, top-p and min-p. Its reference is SGLang's sampler, which sorts."""

from typing import NamedTuple

import torch
from torch import Tensor

from sgl_eagle3_srt.cpu.kernels.graph import launch


class Filters(NamedTuple):
    """By request. Each judges the whole distribution, and ties with the last kept token stay."""

    top_ks: Tensor  # 1 for the argmax
    top_ps: Tensor
    min_ps: Tensor


def sample(
    scores: Tensor,  # [rows, vocabulary]
    rows: Tensor,
    filters: Filters,
    temperatures: Tensor | None = None,  # with them the scores are logits, else probabilities
    requests: Tensor | None = None,  # whose each row is; by default a request has one
) -> Tensor:
    """A token for each of `rows`. The seed is torch's, so all ranks draw alike."""
    tokens, seed = torch.empty_like(rows), int(torch.randint(1 << 62, ()))
    requests = rows if requests is None else requests
    launch(
        "sample",
        *(scores.contiguous(), scores.shape[1], rows, requests, len(rows)),
        *(temperatures, filters.top_ps, filters.min_ps, filters.top_ks, seed, tokens),
    )
    return tokens
