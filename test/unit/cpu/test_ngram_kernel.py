import random

import pytest

from sgl_eagle3_srt.cpu.adaptive.ngram_drafter import CompiledNgramDrafter
from support.lookup_steps import assert_drafts_as_torch


@pytest.mark.parametrize("is_tree", [False, True], ids=["chain", "tree"])
def test_the_kernels_propose_and_learn_what_torch_does(c_kernels, is_tree):
    sizes = random.Random(0).choices(range(8), k=120)
    # C adds to the counts one by one, which may round otherwise.
    assert_drafts_as_torch(CompiledNgramDrafter, sizes, is_tree, rtol=1e-6)
