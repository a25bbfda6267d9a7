"""Muon: momentum whose singular values are all set near one. It needs fewer tokens than AdamW."""

from collections.abc import Iterable

import torch
from torch import Tensor

from sgl_eagle3.model.precision import matmul_dtype

_MOMENTUM = 0.9
_ADAM_RMS = 0.2  # of a typical AdamW update, so that both take the same learning rate
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5


class Muon(torch.optim.Optimizer):
    """torch's own always iterates in bfloat16, which most CPUs emulate."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for matrix in group["params"]:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                update = orthogonalized(matrix.grad.lerp(momentum, _MOMENTUM))
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(update, alpha=group["lr"] * _ADAM_RMS * max(matrix.shape) ** 0.5)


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
