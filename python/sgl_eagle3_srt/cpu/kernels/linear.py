"""Linear layers on packed weights, where a few rows cost about what one does."""

import contextlib
import enum
import mmap
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sgl_eagle3_srt.cpu.kernels.graph import launch, new_output
from sgl_eagle3_srt.cpu.kernels.library import library
from sgl_eagle3_srt.cpu.kernels.signatures import real_of

FEWEST_COARSE_WEIGHTS = 1 << 18  # a smaller matrix takes no time to read
_CHUNK_BYTES = 64 << 20
_INPUT_BLOCK = 32  # as in csrc/linear.h
_LARGEST_BYTE = 127
_ROWS_AT_ONCE = 1024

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


class PackedWeight:
    """Graphs hold the records' addresses, so they follow a repacked weight."""

    def __init__(self, weight: Tensor, lanes: int) -> None:
        self._panel = 2 * lanes
        self._panels: dict[torch.dtype, Tensor] = {}  # all stay, since pages are never given back
        self.record = torch.zeros(2, dtype=torch.int64)  # linear.h's Weight
        self._coarse_record: Tensor | None = None  # coarse.c's CoarseWeight
        self.pack(weight)

    def coarse_record(self, weight: Tensor) -> Tensor:
        if self._coarse_record is None:
            self._coarse_record = torch.zeros(4, dtype=torch.int64)
            self._pack_coarsely(weight, self._coarse_record)
        return self._coarse_record

    def pack(self, weight: Tensor) -> None:
        """In bfloat16 where that loses nothing, else in float32."""
        narrow = weight.detach().bfloat16()
        is_bfloat16 = weight.dtype == torch.bfloat16 or torch.equal(narrow.float(), weight)
        self.record[0] = self._store(narrow if is_bfloat16 else weight.detach(), torch.int32)
        self.record[1] = is_bfloat16
        if self._coarse_record is not None:
            self._pack_coarsely(weight, self._coarse_record)

    def _pack_coarsely(self, weight: Tensor, record: Tensor) -> None:
        x_limit = min(2**15 - 1, (2**31 - 1) // (_LARGEST_BYTE * weight.shape[1]))
        parts = (_in_8_bits(rows.float(), x_limit) for rows in weight.detach().split(_ROWS_AT_ONCE))
        rows, *columns = map(torch.cat, zip(*parts, strict=True))
        self._scales_and_errors = [F.pad(each, (0, self._panel)) for each in columns]
        addresses = [each.data_ptr() for each in self._scales_and_errors]
        record.copy_(torch.tensor([self._store(rows, torch.int16), *addresses, x_limit]))

    def _store(self, rows: Tensor, word: torch.dtype) -> int:
        """Returns the panels' address."""
        padding = (0, -rows.shape[1] % _INPUT_BLOCK, 0, -len(rows) % self._panel)
        words = F.pad(rows, padding).contiguous().view(word)
        panels = words.view(-1, self._panel, words.shape[1]).transpose(1, 2)
        if rows.dtype not in self._panels:
            self._panels[rows.dtype] = _pages.allocate(words.nbytes).view(word).view(panels.shape)
        return self._panels[rows.dtype].copy_(panels).data_ptr()


def _in_8_bits(rows: Tensor, x_limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """The bytes, each row's scale, and how far its product with an x of length 1 can be off."""
    inputs = rows.shape[1]
    scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / _LARGEST_BYTE
    rounded = (rows / scales).round()
    # By Cauchy and Schwarz: from rounding the row, from rounding x, and from float32's own sums.
    of_row = (rows - rounded * scales).norm(dim=1)
    share = inputs**0.5 / x_limit + (inputs + 8) * torch.finfo(torch.float32).eps
    return rounded.to(torch.int8), scales[:, 0], of_row + share * (rows.norm(dim=1) + of_row)


_pages = _HugePages()
_packed: WeakIdKeyDictionary = WeakIdKeyDictionary()


def packed(weight: Tensor, lanes: int) -> PackedWeight:
    found: PackedWeight | None = _packed.get(weight)
    if found is None:
        found = _packed[weight] = PackedWeight(weight, lanes)
    return found


def repack_weights(changed: Sequence[Tensor] | None = None) -> None:
    """Call after these weights, or any, have changed in place."""
    storages = {each.untyped_storage().data_ptr() for each in changed or ()}
    for weight, copies in _packed.items():
        if changed is None or weight.untyped_storage().data_ptr() in storages:
            copies.pack(weight)
