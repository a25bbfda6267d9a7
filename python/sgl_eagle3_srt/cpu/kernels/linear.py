"""Linear layers on packed weights, where a few rows cost about what one does."""

import contextlib
import mmap
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sgl_eagle3_srt.cpu.kernels.graph import launch, new_output
from sgl_eagle3_srt.cpu.kernels.library import library
from sgl_eagle3_srt.cpu.kernels.signatures import real_of

_CHUNK_BYTES = 64 << 20
_INPUT_BLOCK = 32  # as in csrc/linear.h


class _HugePages:
    """Memory on huge pages: a pass over the weights otherwise misses the TLB all along."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def allocate(self, size: int) -> Tensor:
        if size > len(self._rest):
            memory = mmap.mmap(-1, max(size, _CHUNK_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError, AttributeError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(memory, dtype=torch.uint8)
        block, self._rest = self._rest[:size], self._rest[size:]
        return block


class _PackedWeight:
    """The panels of csrc/linear.h: in bfloat16 where that loses nothing, else in float32."""

    def __init__(self, weight: Tensor, lanes: int) -> None:
        self._lanes = lanes
        self._panels: dict[bool, Tensor] = {}  # both kinds stay, since pages are never given back
        # Graphs hold this record's address, so they follow a repacked weight.
        self.record = torch.zeros(2, dtype=torch.int64)
        self.pack(weight)

    def pack(self, weight: Tensor) -> None:
        narrow = weight.detach().bfloat16()
        is_bfloat16 = weight.dtype == torch.bfloat16 or torch.equal(narrow.float(), weight)
        rows = narrow if is_bfloat16 else weight.detach()
        rows = F.pad(rows, (0, -rows.shape[1] % _INPUT_BLOCK, 0, -len(rows) % (2 * self._lanes)))
        words = rows.contiguous().view(torch.int32)
        panels = words.view(-1, 2 * self._lanes, words.shape[1]).transpose(1, 2)
        if is_bfloat16 not in self._panels:
            memory = _pages.allocate(words.nbytes)
            self._panels[is_bfloat16] = memory.view(torch.int32).view(panels.shape)
        packed = self._panels[is_bfloat16].copy_(panels)
        self.record[0], self.record[1] = packed.data_ptr(), is_bfloat16


_pages = _HugePages()
_packed: WeakIdKeyDictionary = WeakIdKeyDictionary()


def repack_weights(changed: Sequence[Tensor] | None = None) -> None:
    """Call after these weights, or any, have changed in place."""
    storages = {each.untyped_storage().data_ptr() for each in changed or ()}
    for weight, packed in _packed.items():
        if changed is None or weight.untyped_storage().data_ptr() in storages:
            packed.pack(weight)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, unrounded: bool = False
) -> Tensor:
    """With `unrounded`, the result keeps the float32 of the sums."""
    kernels = library()
    fits = x.ndim == 2 and x.numel() > 0 and x.shape[1] == weight.shape[1] and x.stride(1) == 1
    if kernels is None or not fits or not x.dtype == weight.dtype == real_of(x):
        return F.linear(x, weight, bias)  # which also words the error for a wrong width
    packed = _packed.get(weight)
    if packed is None:
        packed = _packed[weight] = _PackedWeight(weight, kernels.lanes)
    outputs, inputs = weight.shape
    y = new_output(len(x), outputs, torch.float32 if unrounded else x.dtype)
    bias = None if bias is None else bias.float()
    results = (None, y) if unrounded else (y, None)
    launch("linear", x, x.stride(0), len(x), inputs, outputs, packed.record, bias, *results)
    return y
