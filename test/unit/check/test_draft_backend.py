"""The draft's backend follows the target's, unless the head's window or head size forbids."""

import pytest

from sgl_eagle3.check.backends import changed_arguments
from support.checkpoints import Pair

ON_TRITON = {"speculative_draft_attention_backend": "triton"}
ONE_STEP = {"speculative_num_steps": 1}


@pytest.fixture
def pair(tmp_path):
    return Pair.sound(tmp_path).with_head_dim(64)


@pytest.mark.parametrize(
    ("gpu", "flags", "changed"),
    [
        ("8.0", {}, ON_TRITON),
        ("8.0", {"speculative_adaptive": True}, ON_TRITON),
        ("8.0", ONE_STEP, {}),
        ("8.0", {"sglang_version": (1, 0, 1)}, {}),
        ("9.0", {}, {}),
        ("10.0", {"speculative_eagle_topk": 1}, ON_TRITON),  # trtllm_mha builds on flashinfer
        ("9.0", {"decode_attention_backend": "flashinfer"}, ON_TRITON),
        ("9.0", {"prefill_attention_backend": "flashinfer"}, {}),
    ],
)
@pytest.mark.parametrize("source", ["config", "flag"])
def test_a_window_keeps_the_draft_off_an_old_flashinfer(pair, source, gpu, flags, changed):
    if source == "config":
        pair.config |= {"sliding_window": 16, "use_sliding_window": True}
    else:
        flags = flags | {"speculative_draft_window_size": 16}
    report = pair.report(gpus=(gpu,), **flags)
    assert changed_arguments(report.plan) == changed
    assert any(finding.code == "backend" for finding in report.findings) == bool(changed)


@pytest.mark.parametrize(
    ("gpu", "target", "draft"),
    [("8.0", "flashinfer", "triton"), ("9.0", "fa3", "fa3"), ("10.0", "trtllm_mha", "triton")],
)
def test_the_drafts_own_head_size_counts(pair, gpu, target, draft):
    plan = pair.with_head_dim(96).plan(gpus=(gpu,), speculative_eagle_topk=1)
    assert (plan.attention_backend, plan.draft_attention_backend) == (target, draft)


def test_the_draft_needs_no_sinks(pair):
    pair.target["model_type"] = "gpt_oss"
    report = pair.report(gpus=("9.0",), speculative_draft_attention_backend="flashinfer")
    assert (report.plan.draft_attention_backend, report.findings) == ("flashinfer", ())


def test_a_flag_that_cannot_draft_the_tree_gives_way_to_the_targets_backend(pair):
    flags = {"speculative_draft_attention_backend": "trtllm_mha", "speculative_eagle_topk": 4}
    plan = pair.plan(gpus=("10.0",), **flags)
    assert changed_arguments(plan) == {"speculative_draft_attention_backend": "flashinfer"}


def test_the_drafts_own_kv_dtype_counts(pair):
    plan = pair.plan(gpus=("9.0",), speculative_draft_kv_cache_dtype="fp8_e5m2")
    assert changed_arguments(plan) == ON_TRITON
