"""The small fused operators. Their references are SGLang's `forward_native` methods and sampler."""

from typing import NamedTuple

import torch
from torch import Tensor

from sgl_eagle3_srt.cpu.kernels.graph import launch, new_output
from sgl_eagle3_srt.cpu.kernels.library import library
from sgl_eagle3_srt.cpu.kernels.signatures import real_of


def accepts(*tensors: Tensor) -> bool:
    """Whether the kernels can take these: all float32 or all bfloat16, with contiguous rows."""
    real = real_of(tensors[0])
    return library() is not None and all(
        tensor.dtype == real and tensor.numel() > 0 and tensor.stride(-1) == 1 for tensor in tensors
    )


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, width = x.numel() // len(weight), len(weight)
    y = new_output(rows, width, x.dtype)
    launch("rms_norm", x.contiguous(), None, weight, y, None, rows, width, float(eps))
    return y.view(x.shape)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the normed sum, and the sum."""
    rows, width = x.numel() // len(weight), len(weight)
    y, total = new_output(rows, width, x.dtype), new_output(rows, width, x.dtype)
    x, residual = x.contiguous(), residual.contiguous()
    launch("rms_norm", x, residual, weight, y, total, rows, width, float(eps))
    return y.view(x.shape), total.view(x.shape)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    width = gate_up.shape[-1] // 2
    rows = gate_up.numel() // (2 * width)
    y = new_output(rows, width, gate_up.dtype)
    launch("silu_and_mul", gate_up.contiguous(), y, rows, width)
    return y.view(*gate_up.shape[:-1], width)


def rotate_(q: Tensor, k: Tensor, positions: Tensor, cos_sin: Tensor, head_dim: int) -> None:
    """NeoX-style RoPE, in place, on q and k of shape [tokens, heads x head dim]."""
    shape = (q.stride(0), k.stride(0), q.shape[1], k.shape[1], len(q), head_dim)
    launch("rotate", q, k, *shape, positions.long().contiguous(), cos_sin, *cos_sin.shape)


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
