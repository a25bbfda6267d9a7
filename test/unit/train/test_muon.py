"""The optimizer, and how ranks share it."""

import itertools
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from sgl_eagle3.model import Head
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.train import estimate, muon
from sgl_eagle3.train.settings import Recipe
from support import shared_muon, tiny

LLAMA_8B = replace(
    tiny.PLAN,
    hidden_size=4096,
    target_hidden_size=4096,
    intermediate_size=14336,
    heads=32,
    kv_heads=8,
    head_dim=128,
    draft_vocab_size=32_000,
)
CPU = torch.device("cpu")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for module in (muon, estimate):
        monkeypatch.setattr(module, "matmul_dtype", lambda _: torch.bfloat16)


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_muon_keeps_directions_and_sets_singular_values_near_one(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ muon.orthogonalized(matrix).float() @ right.T
    assert_close(values, torch.eye(12), atol=0.35, rtol=0)
    assert_close(values, values.diag().diag(), atol=0.05, rtol=0)


def counted_step(rank, ranks):
    """One rank's operations and momentum for Llama 8B, on tensors that hold no data."""
    with torch.device("meta"):
        matrices = [weight for weight in Head(LLAMA_8B).parameters() if weight.ndim == 2]
    for matrix in matrices:
        matrix.grad = torch.empty_like(matrix)
    optimizer = muon.Muon(matrices, 0, TrainGroup(rank, ranks))
    with FlopCounterMode(display=False) as counter:
        optimizer.step()
    return counter.get_total_flops(), sum(s["momentum"].numel() for s in optimizer.state.values())


@pytest.mark.parametrize(("ranks", "percent"), [(2, 51), (4, 30), (8, 20), (16, 20)])
def test_no_rank_repeats_work_and_the_estimates_count_the_busiest(
    ranks, percent, as_on_a_gpu, monkeypatch
):
    monkeypatch.setattr(TrainGroup, "copy_from", lambda *_: None)
    alone, weights = counted_step(0, 1)
    operations, momentum = zip(*(counted_step(rank, ranks) for rank in range(ranks)), strict=True)
    assert (sum(operations), sum(momentum)) == (alone, weights)
    assert round(100 * max(operations) / alone) == percent

    one, several = (estimate.resident_bytes(LLAMA_8B, CPU, count) for count in (1, ranks))
    assert several - one == pytest.approx(4 * max(momentum), rel=1e-3)  # and DDP's buckets
    monkeypatch.setattr(estimate, "_usual_flops", lambda _: 1)
    one, several = (  # of 500 updates
        estimate.learning_seconds(LLAMA_8B, Recipe(epochs=1), 1e6, CPU, count) / 500
        for count in (1, ranks)
    )
    assert several == pytest.approx((one - alone) / ranks + max(operations))


@pytest.mark.parametrize("ranks", [2, 3])
def test_no_other_division_of_whole_matrices_is_much_better(ranks):
    shapes = [weight.shape for weight in Head(tiny.PLAN).parameters() if weight.ndim == 2]
    costs = list(map(muon.operations, shapes))

    def busiest(owners):
        return max(sum(itertools.compress(costs, (o == r for o in owners))) for r in range(ranks))

    best = min(map(busiest, itertools.product(range(ranks), repeat=len(shapes))))
    assert busiest(muon.owners(shapes, ranks)) <= 1.1 * best


def test_gloo_ranks_end_with_one_ranks_weights_however_often_their_number_changes(tmp_path):
    counts = (2, 1, 5, 3)  # of five, one has no matrix
    command = [sys.executable, shared_muon.__file__, tmp_path, *map(str, counts)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr

    matrices, optimizer = shared_muon.start(TrainGroup())
    for stage, count in enumerate(counts):
        shared_muon.take_steps(optimizer, matrices, stage)
        for rank in range(count):
            found, held = torch.load(tmp_path / f"{stage}-{rank}.pt")
            assert_close(found, matrices, atol=0, rtol=0)
            owners = muon.owners(shared_muon.SHAPES, count)
            assert held == [owner == rank for owner in owners]
