"""The check never moves GPT-OSS to where its output can change."""

import itertools

import pytest

from sgl_eagle3.check import Tree
from support.checkpoints import Pair, labels

TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 4, "speculative_num_draft_tokens": 8}
DETERMINISTIC = {"enable_deterministic_inference": True}
SPLIT = {"prefill_attention_backend": "fa4", "decode_attention_backend": "triton"}
MOVED, LESS, WARNED = "repaired[backend]", "repaired[tree]", "warning[tree-window]"


@pytest.fixture
def pair(tmp_path):
    pair = Pair.sound(tmp_path).with_head_dim(64)
    pair.target["model_type"] = "gpt_oss"
    return pair.write()


@pytest.mark.parametrize(
    ("gpu", "flags", "tree", "expected"),
    [
        ("9.0", TREE, Tree(3, 1, 4), [MOVED, LESS]),
        ("10.0", TREE, Tree(3, 1, 4), [MOVED, LESS]),
        ("10.0", TREE | {"speculative_adaptive": True}, Tree(3, 1, 4), [MOVED, LESS]),
        ("10.0", TREE | {"corrects_tree_window": True}, Tree(3, 4, 8), [MOVED]),
        ("10.0", DETERMINISTIC, Tree(0, 1, 1), [MOVED, LESS]),
        ("10.0", {"rl_on_policy_target": "fsdp"}, Tree(0, 1, 1), [MOVED, LESS]),
        ("10.0", DETERMINISTIC | {"sglang_version": (1, 0, 1)}, Tree(3, 1, 4), [MOVED]),
        # SGLang's own choice, or the user's.
        ("12.0", TREE, Tree(3, 4, 8), [WARNED]),
        ("12.0", TREE | {"corrects_tree_window": True}, Tree(3, 4, 8), []),
        ("12.0", DETERMINISTIC, Tree(3, 1, 4), [WARNED]),
        ("9.0", TREE | {"attention_backend": "triton"}, Tree(3, 4, 8), [WARNED]),
        ("10.0", TREE | SPLIT, Tree(3, 4, 8), [MOVED, WARNED, "warning[tree-sinks]"]),
        ("9.0", TREE | {"attention_backend": "fa3"}, Tree(3, 4, 8), ["warning[tree-sinks]"]),
    ],
)
def test_who_chose_triton_decides_between_a_repair_and_a_warning(pair, gpu, flags, tree, expected):
    report = pair.check(gpus=(gpu,), **flags)
    assert (report.plan.tree, labels(report)) == (tree, expected)


def test_the_warning_applies_wherever_triton_runs(pair):
    assert labels(pair.check(device="cpu", attention_backend="triton", **TREE)) == [MOVED]
    on_triton = {"attention_backend": "triton", "interprets_triton": True}
    assert labels(pair.check(device="cpu", **on_triton, **TREE)) == [WARNED]


def test_no_tree_is_moved_to_an_uncorrected_triton(pair):
    hardware = ("", "8.0", "9.0", "10.0", "12.0", "rocm", "9.0 10.0")
    flags = ("attention_backend", "prefill_attention_backend", "decode_attention_backend")
    for gpus, flag, asked in itertools.product(hardware, flags, (None, "flashinfer", "trtllm_mha")):
        plan = pair.check(gpus=tuple(gpus.split()), **TREE, **{flag: asked}).plan
        assert plan.tree.topk == 1 or not plan.changed_backends, (gpus, flag, asked)
