"""Finds where a request's text has ended like this before, and what came next.

Each request has a row of its own: its latest tokens in a ring, and a hash table from n-grams to
the position after their last occurrence. A step costs the same at any length. Collisions only
lose a match, because each hit is compared with the text.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sgl_eagle3.drafting.device import to_device

LONGEST_MATCH = 24

GRAMS = (1, 2, 4, 8)
_SLOTS_PER_TOKEN = 4  # at 100,000 tokens, a step misses about one in ten of the oldest matches
MOST_BYTES = 384 << 20
_FEWEST_TOKENS, _MOST_TOKENS = 1 << 8, 1 << 17
_NO_TOKEN = -1
_PIECE = 16  # tokens, which is what the smallest kernel appends at once


class Continuation(NamedTuple):
    tokens: Tensor  # [requests, count]
    matched: Tensor  # [requests, 1]: how many tokens before them equal the text's last ones


class NgramProposer:
    def __init__(self, rows: int, context_length: int, vocab_size: int, device: str) -> None:
        affordable = MOST_BYTES // (rows * 4 * (1 + _SLOTS_PER_TOKEN))
        wanted = min(_MOST_TOKENS, 2 * context_length - 1, affordable)
        # A power of two, so that a mask wraps positions.
        self.capacity = 1 << max(_FEWEST_TOKENS, wanted).bit_length() - 1
        self._vocab_size = vocab_size
        self.text = torch.zeros(rows, self.capacity, dtype=torch.int32, device=device)
        self.after = self.text.new_zeros(rows, _SLOTS_PER_TOKEN * self.capacity)
        self._back = torch.arange(1, LONGEST_MATCH + 1, device=device)
        odd = torch.randint(1 << 40, (max(GRAMS),), generator=torch.Generator().manual_seed(0)) | 1
        in_gram = torch.arange(max(GRAMS)) < torch.tensor(GRAMS)[:, None]
        self.factors = (odd * in_gram).to(device)  # [grams, tokens back]

    def clear(self, rows: Tensor) -> None:
        self.text.index_fill_(0, rows, _NO_TOKEN)
        self.after.index_fill_(0, rows, 0)

    def in_pieces(self, rows: Sequence[int], texts: Sequence[Sequence[int]]) -> Tensor:
        """[pieces, 3 + tokens] on the device: each one's row, root and count, and its tokens."""
        pieces = []
        for row, text in zip(rows, texts, strict=True):
            # The last piece's padding must not wrap around the ring.
            kept = np.asarray(text)[_PIECE - self.capacity :]
            # An image's placeholders lie past the vocabulary, and must never be drafted.
            kept = np.where(kept < self._vocab_size, kept, 0)
            starts = np.arange(0, len(kept), _PIECE)
            tokens = np.pad(kept, (0, -len(kept) % _PIECE), constant_values=_NO_TOKEN)
            roots, counts = len(text) - len(kept) - 1 + starts, (len(kept) - starts).clip(0, _PIECE)
            columns = np.full_like(starts, row), roots, counts, tokens.reshape(-1, _PIECE)
            pieces.append(np.column_stack(columns))
        return to_device(np.concatenate(pieces).astype(np.int32), self.text.device)

    def append(self, rows: Tensor, lengths: Tensor, tokens: Tensor, counts: Tensor) -> None:
        """Adds the first `counts` of each row of `tokens` to texts of `lengths` tokens."""
        rows, steps = rows[:, None], torch.arange(tokens.shape[1], device=tokens.device)
        positions = lengths[:, None] + steps
        self.text[rows, positions & self.capacity - 1] = tokens.int()
        slots = self._slots(self._before(rows, positions, max(GRAMS)))
        slots += rows[..., None] * self.after.shape[1]
        added = (positions * (steps < counts[:, None])).int()[..., None].expand_as(slots)
        # Of equal slots the latest must win on every rank, which plain assignment does not promise.
        self.after.view(-1).scatter_reduce_(0, slots.flatten(), added.flatten(), "amax")

    def continuation(self, rows: Tensor, lengths: Tensor, count: int) -> Continuation:
        rows, lengths = rows[:, None], lengths[:, None]
        last = self._before(rows, lengths, LONGEST_MATCH)  # [requests, 1, tokens back]
        starts = self.after[rows, self._slots(last[:, 0, : max(GRAMS)])]  # [requests, grams]
        matches = (self._before(rows, starts, LONGEST_MATCH) == last).cumprod(-1).sum(-1)
        matched, best = matches.max(-1, keepdim=True)
        start = starts.gather(1, best)
        # A continuation that reaches the end of the text goes round again, as a loop would.
        positions = start + torch.arange(count, device=rows.device) % (lengths - start).clamp(min=1)
        tokens = self.text[rows, positions & self.capacity - 1]
        return Continuation(tokens.clamp(min=0).long(), matched)

    def _before(self, rows: Tensor, positions: Tensor, count: int) -> Tensor:
        """[requests, positions, count]: the tokens before each position, the nearest first."""
        earlier = positions[..., None] - self._back[:count]
        return self.text[rows[..., None], earlier & self.capacity - 1]

    def _slots(self, before: Tensor) -> Tensor:
        hashes = ((before + 2)[..., None, :] * self.factors).sum(-1)
        return hashes >> 20 & self.after.shape[1] - 1
