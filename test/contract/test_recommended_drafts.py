"""What a head's recommended tree and window change in a launch on faked GPUs."""

from dataclasses import replace

import pytest

from sgl_eagle3.check import Tree
from support import real_backends
from support.gpu_launches import (
    BOTH_ON,
    DECODE,
    DETERMINISTIC,
    DRAFT,
    PATHS,
    SHARED,
    TREE,
    WINDOW,
    Case,
    differences,
    every_case,
    sampled_and_whole,
)

pytestmark = pytest.mark.both_versions


def test_a_recommended_tree_changes_nothing_but_the_tree(resolve):
    cases = every_case(gpus=("9.0", "10.0"), topk=[None], head=["recommending"])
    stock = resolve(cases, plugin=False)
    for case, ours in resolve(cases, plugin=True).items():
        assert differences(ours, stock[case]).keys() == set(TREE)
        assert Tree(*(ours[name] for name in TREE)) == Tree(4, 2, 6)


def test_the_largest_draft_needs_the_governor_and_no_tree_costs_hopper_the_window(resolve):
    chain, tree = Tree(3, 1, 4), Tree(3, 4, 8)
    expected = {
        (): chain,
        (SHARED, "triton"): chain,
        BOTH_ON: chain,
        (*BOTH_ON, SHARED, "triton"): tree,
        (*BOTH_ON, SHARED, "triton", DETERMINISTIC): chain,
    }
    cases = {Case(topk=None, head="as bundled", flags=f): size for f, size in expected.items()}
    cases[Case(topk=None, head="older")] = chain
    cases[Case(topk=None, head="older", flags=(SHARED, "triton"))] = tree
    for case, ours in resolve(list(cases), plugin=True).items():
        assert Tree(*(ours[name] for name in TREE)) == ours.status.plan.tree == cases[case], case
        assert ours.status.plan.window and "warning[window-unused]" not in ours.findings, case


@sampled_and_whole
def test_a_recommended_window_changes_no_argument_and_its_backends_build(
    host, root, resolve, cases
):
    names = ("triton", "fa3", "trtllm_mha", "flashinfer")
    flags = [(), *((SHARED, name) for name in names), (DRAFT, "triton"), (DECODE, "flashinfer")]
    launches = cases(gpus=("9.0", "10.0"), topk=(1, 4), flags=flags, head=["long"])
    # No version has a window here, whichever launches the sample holds.
    launches += every_case(gpus=["9.0"], topk=[4], flags=[(DRAFT, "fa3")], head=["long"])
    without = resolve([replace(case, head="sound") for case in launches], plugin=True)
    windowed = {}
    for case, ours in resolve(launches, plugin=True).items():
        usual = without[replace(case, head="sound")]
        assert (ours.refusal, usual.refusal) == (None, None), case
        assert differences(ours, usual).keys() <= PATHS, case
        is_windowed = ours.status.plan.window == WINDOW
        assert ours.findings == usual.findings + ["warning[window-unused]"] * (not is_windowed)
        if is_windowed:
            windowed.setdefault(case.gpus, []).append(case.command(root))
    assert 0 < sum(map(len, windowed.values())) < len(launches)
    for gpus, commands in windowed.items():
        built = host.run(gpus, real_backends.build_all, commands, plugin=True)
        assert [error for _, error in built if error] == []
