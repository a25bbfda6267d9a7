"""Linear layers on packed weights, where a few rows cost about what one does."""

import enum

import torch
import torch.nn.functional as F
from torch import Tensor

from sgl_eagle3_srt.cpu.kernels.graph import launch, new_output
from sgl_eagle3_srt.cpu.kernels.library import library
from sgl_eagle3_srt.cpu.kernels.packing import packed
from sgl_eagle3_srt.cpu.kernels.signatures import real_of

FEWEST_COARSE_WEIGHTS = 1 << 18  # a smaller matrix takes no time to read

# Graphs read it at each replay.
is_screening = torch.zeros(1, dtype=torch.int64)


class Accuracy(enum.Enum):
    EXACT = enum.auto()
    # From an 8-bit copy of the weights, which is good enough for a draft.
    COARSE = enum.auto()
    # While `is_screening`, a row's argmax is exact, and the rest are upper bounds from that copy.
    SCREENED = enum.auto()


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    unrounded: bool = False,
    accuracy: Accuracy = Accuracy.EXACT,
) -> Tensor:
    """With `unrounded`, the result keeps the float32 of the sums. A screen needs that."""
    kernels = library()
    fits = x.ndim == 2 and x.numel() > 0 and x.shape[1] == weight.shape[1] and x.stride(1) == 1
    if kernels is None or not fits or not x.dtype == weight.dtype == real_of(x):
        return F.linear(x, weight, bias)  # which also words the error for a wrong width
    copies = packed(weight, kernels.lanes)
    outputs, inputs = weight.shape
    y = new_output(len(x), outputs, torch.float32 if unrounded else x.dtype)
    bias = None if bias is None else bias.float()
    results = (None, y) if unrounded else (y, None)
    exact = (x, x.stride(0), len(x), inputs, outputs, copies.record, bias, *results)
    # AMX multiplies faster than the 8-bit kernel does, and sums in another order.
    if accuracy is Accuracy.EXACT or kernels.uses_amx or outputs * inputs < FEWEST_COARSE_WEIGHTS:
        launch("linear", *exact)
    else:
        assert unrounded or accuracy is Accuracy.COARSE
        switch = is_screening if accuracy is Accuracy.SCREENED else None
        launch("coarse_linear", *exact, copies.coarse_record(weight), switch)
    return y
