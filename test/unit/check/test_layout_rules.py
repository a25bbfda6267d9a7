"""Parallel layouts, and a GPU's flags on a CPU."""

import pytest

from support.checkpoints import labels, only

DP_ATTENTION = [{"dp_size": 4, "enable_dp_attention": True}, {"attn_dp_size": 4}]


@pytest.mark.parametrize("layout", [*DP_ATTENTION, {"disaggregation_mode": "decode", "tp_size": 1}])
def test_repairs_apply(pair, layout):
    report = pair.report(speculative_algorithm="EAGLE", **{"tp_size": 4} | layout)
    assert labels(report) == ["repaired[algorithm]"] and report.plan


@pytest.mark.parametrize("layout", DP_ATTENTION)
def test_head_counts_are_judged_against_one_attention_group(pair, layout):
    assert "error[tp-size]" in labels(pair.report(tp_size=8))
    assert labels(pair.report(tp_size=8, **layout)) == []
    assert "error[tp-size]" in labels(pair.report(tp_size=12, **layout))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"pp_size": 2}, "pipeline"),
        ({"pp_size": 2, "speculative_algorithm": "EAGLE"}, "pipeline"),
        ({"disaggregation_mode": "prefill", "speculative_eagle_topk": 17}, "at most 16"),
        ({"tp_size": 3, "attn_dp_size": 2}, "do not divide"),
    ],
)
def test_what_sglang_would_refuse_is_refused_first(pair, flags, cause):
    report = pair.report(**flags)
    [error] = [finding for finding in report.findings if finding.level == "error"]
    assert (error.code, report.plan) == ("layout", None) and cause in error.message


@pytest.mark.parametrize("name", ["fa3", "flashinfer", "flashmla", "triton", "torch_native"])
@pytest.mark.parametrize("flag", ["attention_backend", "speculative_draft_attention_backend"])
def test_a_cpu_sets_aside_the_backends_that_it_cannot_draft_on(pair, flag, name):
    assert name in only(pair.report(device="cpu", **{flag: name}), "repaired[backend]").message


@pytest.mark.parametrize("name", ["intel_amx", "sgl_eagle3_cpu"])
def test_it_keeps_its_own(pair, name):
    assert "repaired[backend]" not in labels(pair.report(device="cpu", attention_backend=name))
