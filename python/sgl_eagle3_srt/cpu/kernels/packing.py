"""Weights in the layouts that the linear kernels stream. Each is packed on its first use."""

import contextlib
import mmap
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_CHUNK_BYTES = 64 << 20
_INPUT_BLOCK = 32  # as in csrc/linear.h
_LARGEST_BYTE = 127
_ROWS_AT_ONCE = 1024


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
