"""The optimizer of a head's matrices. Ranks divide the matrices among themselves."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sgl_eagle3.devices import matmul_dtype
from sgl_eagle3.ranks import TrainGroup

_MOMENTUM = 0.9
_ADAM_RMS = 0.2  # of a typical AdamW update, so that both take the same learning rate
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon(torch.optim.Optimizer):
    """Momentum whose singular values are all set near one. It needs fewer tokens than AdamW.

    torch's own always iterates in bfloat16, which most CPUs emulate. All ranks must have the same
    gradients, and call `step` and `state_dict` together.
    """

    def __init__(self, matrices: Sequence[Tensor], weight_decay: float, ranks: TrainGroup) -> None:
        super().__init__(matrices, {"lr": 0, "weight_decay": weight_decay})
        self._ranks, self._matrices = ranks, matrices
        self._owners = owners([matrix.shape for matrix in matrices], ranks.count)
        self._mine = [index for index, owner in enumerate(self._owners) if owner == ranks.rank]

    @torch.no_grad()
    def step(self) -> None:
        [group] = self.param_groups
        for matrix in (self._matrices[index] for index in self._mine):
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = orthogonalized(matrix.grad.lerp(momentum, _MOMENTUM))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(update, alpha=group["lr"] * _ADAM_RMS * max(matrix.shape) ** 0.5)
        # Only now, or the ranks would work one after another.
        for matrix, owner in zip(self._matrices, self._owners, strict=True):
            self._ranks.copy_from(owner, matrix)

    def state_dict(self) -> dict[str, Any]:
        """Whole on rank 0, in host memory, so that any number of ranks can resume from it."""
        saved, whole = super().state_dict(), {}
        for index, (matrix, owner) in enumerate(zip(self._matrices, self._owners, strict=True)):
            own = saved["state"].get(index)
            momentum = own["momentum"] if own else torch.zeros_like(matrix)
            self._ranks.copy_from(owner, momentum)
            if self._ranks.rank == 0:
                whole[index] = {"momentum": momentum.cpu()}
        return saved | {"state": whole}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        own = {index: saved["state"][index] for index in self._mine}
        super().load_state_dict(saved | {"state": own})


def owners(shapes: Sequence[Sequence[int]], ranks: int) -> list[int]:
    """Each matrix's rank: the costliest first, each to the rank with the least work so far.

    No matrix is split, since its parts would exchange a Gram matrix in every iteration.
    """
    work, found = [0] * ranks, [0] * len(shapes)
    for index in sorted(range(len(shapes)), key=lambda index: -operations(shapes[index])):
        found[index] = work.index(min(work))
        work[found[index]] += operations(shapes[index])
    return found


def operations(shape: Sequence[int]) -> int:
    """Of orthogonalizing a matrix by iteration."""
    short, long = sorted(shape)
    return _ITERATIONS * 2 * short**2 * (2 * long + short)


def orthogonalized(x: Tensor) -> Tensor:
    if x.shape[0] > x.shape[1]:
        return orthogonalized(x.T).T
    x = x / x.norm().clamp(min=1e-20)
    return _by_iteration(x) if matmul_dtype(x.device) == torch.bfloat16 else _by_eigenvectors(x)


def _by_iteration(x: Tensor) -> Tensor:
    x, (linear, cubic, quintic) = x.bfloat16(), _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def _by_eigenvectors(x: Tensor) -> Tensor:
    """Much cheaper where products are slow. Like the iteration, it leaves tiny values small."""
    squares, vectors = torch.linalg.eigh(x @ x.T)
    gains = squares.clamp(min=_NEWTON_SCHULZ[0] ** (-2 * _ITERATIONS)).rsqrt()
    return (vectors * gains) @ vectors.T @ x
