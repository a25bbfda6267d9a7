"""Lookup's Triton kernels under the interpreter, which runs lanes and programs in turn.

Triton chooses the interpreter on import, so this file runs itself in a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sgl_eagle3.drafting.fused.drafter import FusedNgramDrafter
from sgl_eagle3.drafting.ngram import NgramProposer
from sgl_eagle3.drafting.tree import Beam
from support.lookup_steps import assert_drafts_as_torch
from support.quick_interpreter import skip_bookkeeping

SIZES = (7, 1, 0, 16, 3, 7)
LARGE_SIZES = (64, 65, 33)  # torch takes the second, between two steps of the kernels


def assert_nan_scores_leave_a_tree():
    """NaN sorts first, so a child may come before its parent. The merge must not keep that."""
    drafter = FusedNgramDrafter(NgramProposer(1, 100, 10, "cpu"), "cpu")
    drafter.compile(4, is_tree=True)
    drafter.start([0], [[1, 2, 3, 1, 2]])
    rows, roots = torch.tensor([[0], [4]])
    tokens, parents = torch.tensor([[[5, 6, 3, 8]], [[2, 3, 0, 0]]])
    scores = torch.tensor([[torch.nan, torch.nan, 0.9, 0.1]])
    _, beam = drafter.beam(rows, roots, tokens, Beam.with_parents(parents), scores)
    assert (beam.parents() <= torch.arange(4)).all()
    assert beam.kept.equal(Beam.with_parents(beam.parents()).kept)


def main(seeds, repeats):
    skip_bookkeeping()
    assert_nan_scores_leave_a_tree()
    for seed in range(seeds):
        for is_tree in (False, True):
            for sizes, requests in ((SIZES, 3), (LARGE_SIZES, 1 + seed)):
                steps = sizes * repeats
                assert_drafts_as_torch(FusedNgramDrafter, steps, is_tree, "cpu", requests, seed)


@pytest.mark.parametrize(("seeds", "repeats"), [(1, 1), pytest.param(3, 8, marks=pytest.mark.slow)])
def test_the_kernels_propose_and_learn_what_torch_does(seeds, repeats):
    path = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[2])])
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(path)}
    command = [sys.executable, __file__, str(seeds), str(repeats)]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
