"""No Plan is inexact. test/contract/test_check_against_sglang.py shows that of servers too."""

from collections import Counter
from dataclasses import asdict

import pytest

from sgl_eagle3.check import Tree, check
from sgl_eagle3.check.exactness import exact_arguments
from sgl_eagle3.check.tree import tree_arguments
from sgl_eagle3.findings import Findings
from support import exactness
from support.checkpoints import Pair, labels, only

TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 4, "speculative_num_draft_tokens": 8}
DETERMINISTIC = {"enable_deterministic_inference": True}
CORRECTED, NEW = {"corrects_tree_window": True}, {"sglang_version": (1, 0, 1)}
SPLIT = {"prefill_attention_backend": "fa4", "decode_attention_backend": "triton"}
INTERPRETED = {"device": "cpu", "attention_backend": "triton", "interprets_triton": True}
MOVED, LESS, NONE = "repaired[backend]", "repaired[tree]", "repaired[tree-window]"
CHAIN, WHOLE, NOTHING = Tree(3, 1, 4), Tree(3, 4, 8), Tree(0, 1, 1)


@pytest.fixture
def pair(tmp_path):
    return Pair.sound(tmp_path).with_head_dim(64)


def test_no_plan_is_inexact_and_only_a_choice_changes_replies(tmp_path):
    hardware = ("", "8.0", "9.0", "10.0", "12.0", "gfx942", "9.0 10.0")
    seen = Counter()
    for at, case in enumerate(exactness.generated_cases(800, hardware)):
        version = ((0, 5, 23), (1, 0, 1))[at % 2]
        target, head, launch = case.as_checked(tmp_path, version)
        report = check(target, head, launch)
        if not (plan := report.plan):
            assert not report.passes_strictly, case
            continue
        served = asdict(launch) | {
            name: getattr(plan, name)
            for name in vars(plan)
            if "backend" in name and getattr(plan, name)
        }
        served |= tree_arguments(plan.tree) if plan.tree else {}
        served |= exact_arguments(plan, launch, False, Findings())
        assert exactness.faults(case, served, version, has_our_worker=True) == [], case
        is_chosen = exactness.changes_replies_by_choice(case)
        assert ("warning[replies-differ]" in labels(report)) == is_chosen, case
        assert not (is_chosen and report.passes_strictly), case
        shape = "adaptive" if plan.tree is None else min(plan.tree.steps, plan.tree.topk, 2)
        seen[case.target in exactness.WINDOWED, shape] += 1
    # Drafting nothing would be exact too.
    assert seen[False, 0] == 0 and seen[True, 1] > 5 * seen[True, 0] > 0
    assert min(seen[True, 2], seen[False, 2], seen[True, "adaptive"]) > 10


@pytest.mark.parametrize(
    ("gpu", "flags", "tree", "backend", "expected"),
    [
        ("9.0", TREE, CHAIN, "triton", [MOVED, LESS]),
        ("10.0", TREE | {"speculative_adaptive": True}, CHAIN, "triton", [MOVED, LESS]),
        ("12.0", TREE, CHAIN, "triton", [LESS]),
        ("9.0", TREE | {"attention_backend": "triton"}, CHAIN, "triton", [LESS]),
        ("9.0", TREE | CORRECTED | {"attention_backend": "fa3"}, CHAIN, "fa3", [LESS]),
        ("12.0", TREE | CORRECTED | SPLIT, CHAIN, None, [LESS]),
        ("10.0", TREE | CORRECTED, WHOLE, "triton", [MOVED]),
        ("12.0", TREE | CORRECTED, WHOLE, "triton", []),
        ("9.0", DETERMINISTIC, CHAIN, "fa3", []),
        ("12.0", DETERMINISTIC | {"speculative_adaptive": True}, NOTHING, "triton", [NONE]),
        ("10.0", {"rl_on_policy_target": "fsdp"}, NOTHING, "triton", [MOVED, NONE]),
        ("12.0", DETERMINISTIC | NEW, CHAIN, "triton", []),
        ("12.0", DETERMINISTIC | CORRECTED, CHAIN, "triton", []),
        ("", TREE | {"device": "cpu"}, WHOLE, None, []),
        ("", TREE | INTERPRETED, CHAIN, None, [LESS]),
    ],
)
def test_gpt_oss_drafts_as_much_as_is_exact(pair, gpu, flags, tree, backend, expected):
    pair.target["model_type"] = "gpt_oss"
    report = pair.report(gpus=tuple(gpu.split()), **flags)
    assert (report.plan.tree, report.plan.attention_backend) == (tree, backend)
    assert labels(report) == expected


@pytest.mark.parametrize(("version", "backend"), [({}, "triton"), (NEW, "flashinfer")])
def test_a_window_keeps_its_drafts_by_leaving_the_old_flashinfer(pair, version, backend):
    pair.target |= {"model_type": "mellum", "head_dim": 64}
    plan = pair.plan(gpus=("8.0",), **version)
    assert (plan.tree, plan.attention_backend) == (CHAIN, backend)


@pytest.mark.parametrize(
    ("config", "has_window"),
    [
        ({"model_type": "mistral", "sliding_window": 64}, False),
        ({"model_type": "exaone_moe", "sliding_window": 64}, True),
        ({"model_type": "llama4_text"}, True),
        ({"model_type": "unheard_of", "sliding_window": 64}, True),
        ({"model_type": "unheard_of", "sliding_window": 64, "use_sliding_window": False}, False),
    ],
)
def test_a_window_counts_in_any_family_that_applies_it(pair, config, has_window):
    pair.target |= config
    assert (LESS in labels(pair.report(gpus=("9.0",), **TREE))) == has_window


@pytest.mark.parametrize(
    ("flags", "rejects"),
    [
        ({"gpus": ("gfx942",)} | NEW, True),
        ({"gpus": ("gfx942",)}, False),  # 0.5.23 cannot with this head's reduced vocabulary
        ({"gpus": ("gfx942",), "eagle3_lookup": "on"} | NEW, False),
        ({"gpus": ("gfx942",)} | NEW | TREE, False),
        ({"device": "xpu"} | NEW, False),
    ],
)
def test_where_verification_is_greedy_sampled_requests_are_spared(pair, flags, rejects):
    [message] = [
        each.message for each in pair.report(**flags).findings if each.code == "greedy-verify"
    ]
    assert ("rejection-sampling on" if rejects else "without drafts") in message


def test_rejection_sampling_does_not_cost_a_blank_head_its_governor(pair):
    pair.config["eagle_config"] = {"provenance": {"blank": True}}
    report = pair.report(gpus=("gfx942",), **NEW)
    assert "without drafts" in only(report, "repaired[greedy-verify]").message


def test_a_missing_correction_makes_the_head_unusable(pair):
    report = pair.report(missing_tiers=("stops",))
    assert report.plan is None and "stops" in only(report, "error[not-exact]").message
