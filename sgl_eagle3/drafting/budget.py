"""Spends a step's budget of tokens on the likeliest nodes of the whole batch.

No shape depends on a tensor's values, so a device does all this without the host.
"""

from typing import NamedTuple

import torch
from torch import Tensor


def verify_lens_within(tokens: int, chances: Tensor) -> Tensor:
    """[requests]: how many of its first nodes each one has verified, the root included.

    `chances` are [requests, drafts], and fall along each row, where parents come first.
    """
    requests, drafts = chances.shape
    likeliest = chances.flatten().argsort(descending=True, stable=True)[: tokens - requests]
    owners = likeliest // drafts
    return owners.new_ones(requests).index_add_(0, owners, torch.ones_like(owners))


class Packing(NamedTuple):
    """Between [requests x nodes] rows, and those of them that are verified."""

    verify_lens: Tensor  # [requests]
    packed: Tensor  # [tokens]: the node in each row
    unpacked: Tensor  # [requests x nodes]: each node's row, or else its request's last

    @classmethod
    def of(cls, verify_lens: Tensor, nodes: int, tokens: int) -> "Packing":
        device = verify_lens.device
        is_verified = torch.arange(nodes, device=device) < verify_lens[:, None]
        rows = is_verified.flatten().cumsum(0) - 1
        return cls(verify_lens, torch.searchsorted(rows, torch.arange(tokens, device=device)), rows)


def cut_paths(paths: Tensor, verify_lens: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """Each accepted path up to its first node that was not verified, and the paths' lengths.

    The token at a path's last node has the target's distribution whether or not a draft matched
    it, so a cut that was settled before sampling changes no distribution.
    """
    is_kept = (paths >= 0) & (paths % nodes < verify_lens[:, None])
    return paths.masked_fill(~is_kept, -1), is_kept.sum(1, dtype=paths.dtype)
