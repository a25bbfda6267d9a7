"""The workers that a launch gets on faked GPUs, and the corrections that they bring."""

import pytest

from support import sglang_gates
from support.gpu_launches import (
    SHARED,
    Case,
)

pytestmark = pytest.mark.both_versions


def test_cuda_gets_our_worker_and_runners(host, root):
    command = Case("gpt_oss", 4, flags=(SHARED, "triton")).command(root)
    assert host.run("9.0", sglang_gates.classes_built, command, plugin=True) == [
        "CudaSRTPlatform",
        "Eagle3Worker",
        "Eagle3DraftWorker",
        "Eagle3DraftGraphRunner",
        "Eagle3DraftExtendGraphRunner",
    ]


@pytest.mark.parametrize("flags", [("--use-ray",), ("--tokenizer-worker-num", 2)])
def test_the_plugin_follows_the_arguments_into_processes_that_load_none(host, root, flags):
    command = Case(flags=flags).command(root)
    pickled = host.run("9.0", sglang_gates.pickled_arguments, command, plugin=True)
    assert host.run("9.0", sglang_gates.worker_for, pickled, plugin=False) == "Eagle3Worker"


@pytest.mark.parametrize(
    ("switch", "is_live", "expected"),
    [
        ("", True, ("repaired[tree]", 1, False)),
        ("1", True, ("repaired[backend]", 4, True)),
        ("1", False, ("repaired[tree]", 1, False)),
    ],
)
def test_a_tree_in_a_window_is_corrected_or_a_chain(host, root, switch, is_live, expected):
    command = Case("gpt_oss", 4).command(root)
    assert (
        host.run("9.0", sglang_gates.tree_window, command, switch, is_live, plugin=True) == expected
    )


def test_a_request_has_the_whole_context(host, root):
    limits = (sglang_gates.length_limits, Case(topk=4).command(root), 512)
    reserved, stock_limit = host.run("9.0", *limits, plugin=False)
    assert reserved == 12 and host.run("9.0", *limits, plugin=True) == (0, stock_limit)
