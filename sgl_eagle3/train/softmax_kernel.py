"""A Triton softmax that overwrites its logits and gives their logsumexp, at any vocabulary size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


def softmax_in_place(logits: Tensor) -> Tensor:
    rows, columns = logits.shape
    log_sums = logits.new_empty(rows, dtype=torch.float32)
    _softmax_rows[(rows,)](logits, log_sums, logits.stride(0), columns, _BLOCK, num_warps=8)
    return log_sums


@triton.jit
def _softmax_rows(
    logits: tl.tensor,
    log_sums: tl.tensor,
    stride: tl.tensor,
    columns: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    # Each lane keeps a running maximum and sum. A finite floor keeps the empty ones from NaN.
    tops = tl.full([block], -1e30, tl.float32)
    sums = tl.zeros([block], tl.float32)
    for start in range(0, columns, block):
        at = start + tl.arange(0, block)
        values = tl.load(logits + at, at < columns, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(tops, values)
        sums = sums * tl.exp(tops - higher) + tl.exp(values - higher)
        tops = higher
    top = tl.max(tops, 0)
    log_sum = top + tl.log(tl.sum(sums * tl.exp(tops - top), 0))
    tl.store(log_sums + row, log_sum)
    for start in range(0, columns, block):
        at = start + tl.arange(0, block)
        values = tl.load(logits + at, at < columns, other=-float("inf")).to(tl.float32)
        tl.store(logits + at, tl.exp(values - log_sum), at < columns)
