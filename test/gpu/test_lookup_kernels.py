"""Lookup's Triton kernels against torch. Only here do their lanes and programs run at once."""

import random

import pytest

from support.lookup_steps import assert_drafts_as_torch


@pytest.mark.parametrize("most_drafts", [7, 31, 64])
@pytest.mark.parametrize("is_tree", [False, True], ids=["chain", "tree"])
def test_fused_lookup(cuda, is_tree, most_drafts):
    from sgl_eagle3.drafting.fused.drafter import FusedNgramDrafter

    sizes = [most_drafts, *random.Random(0).choices(range(most_drafts + 1), k=40)]
    # With five tokens in all, lanes often share a slot, and requests a cell.
    assert_drafts_as_torch(FusedNgramDrafter, sizes, is_tree, cuda, requests=200)
