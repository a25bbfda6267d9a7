"""The choice of attention backends, as a pure function of hardware and flags."""

import itertools

import pytest

from sgl_eagle3.check import Launch
from sgl_eagle3.check.backend_table import BACKENDS, Device, Needs, obstacle
from sgl_eagle3.check.backends import changed_arguments, choose_backends, phases
from sgl_eagle3.findings import Findings

REPAIRED, NEWER = "repaired[backend]", (1, 0, 1)


def choose(gpus="", *, sinks=True, topk=1, head_dim=None, **flags):
    found = Findings()
    launch = Launch(gpus=tuple(gpus.split()), speculative_eagle_topk=topk, **flags)
    backends = choose_backends(launch, sinks=sinks, topk=topk, head_dim=head_dim, found=found)
    return backends, [f"{finding.level}[{finding.code}]" for finding in found]


@pytest.mark.parametrize(
    ("gpus", "topk", "asked", "chosen", "expected"),
    [
        ("8.0", 1, None, "triton", []),
        ("9.0", 1, None, "fa3", []),
        ("10.0 10.3", 1, None, "trtllm_mha", []),
        ("12.0", 1, None, "triton", []),
        ("gfx942", 1, None, "aiter", []),
        ("9.0 10.0", 1, None, "triton", [REPAIRED]),
        ("9.0 10.0", 1, "trtllm_mha", "trtllm_mha", []),
        ("9.0 10.0", 1, "fa3", "triton", [REPAIRED]),
        ("9.0", 1, "flashinfer", "fa3", [REPAIRED]),
        ("9.0", 1, "flex_attention", "fa3", [REPAIRED]),
        ("8.0", 1, "fa3", "fa3", []),
        ("8.0", 1, "trtllm_mha", "triton", [REPAIRED]),
        ("10.0", 1, "fa3", "trtllm_mha", [REPAIRED]),
        ("9.0", 4, None, "triton", [REPAIRED]),
        ("9.0", 4, "fa3", "fa3", []),
        ("10.0", 4, "trtllm_mha", "triton", [REPAIRED]),
        ("gfx942", 4, None, "triton", [REPAIRED]),
        ("", 1, None, None, []),
        ("", 1, "flashinfer", "triton", [REPAIRED]),
        ("", 4, None, "triton", [REPAIRED]),
    ],
)
def test_gpt_oss(gpus, topk, asked, chosen, expected):
    backends, labels = choose(gpus, topk=topk, attention_backend=asked)
    assert (phases(backends), labels) == ((chosen, chosen), expected)
    assert changed_arguments(backends) == ({"attention_backend": chosen} if expected else {})


@pytest.mark.parametrize(
    ("gpus", "flags", "chosen"),
    [
        ("8.9", {}, "flashinfer"),
        ("9.0", {}, "fa3"),
        ("8.0 9.0", {}, "flashinfer"),
        ("9.0 10.0", {}, "triton"),
        ("10.0", {"rl_on_policy_target": "fsdp"}, "flashinfer"),
        ("9.0", {"topk": 4}, "flashinfer"),
        ("10.0", {}, "trtllm_mha"),
        ("10.0", {"topk": 4}, "flashinfer"),
        ("8.0", {"kernels": frozenset({"triton"})}, "triton"),
        ("10.0", {"topk": 4, "attention_backend": "fa4"}, "fa4"),
        ("10.0", {"topk": 4, "attention_backend": "fa4", "page_size": 16}, "flashinfer"),
        ("9.0", {"attention_backend": "torch_native"}, "fa3"),
        ("9.0", {"attention_backend": "one_we_do_not_know"}, "one_we_do_not_know"),
        ("9.0", {"enable_deterministic_inference": True}, "fa3"),
        ("10.0", {"enable_deterministic_inference": True}, "flashinfer"),
        ("gfx942", {"enable_deterministic_inference": True}, "triton"),
        ("9.0", {"kv_cache_dtype": "fp8_e5m2"}, "triton"),
        ("10.0", {"kv_cache_dtype": "nvfp4"}, None),
        ("9.0", {"attention_backend": "flex_attention"}, "fa3"),
        ("9.0", {"device": "cpu", "attention_backend": "triton"}, None),
    ],
)
def test_other_targets(gpus, flags, chosen):
    assert choose(gpus, sinks=False, **flags)[0].attention_backend == chosen


@pytest.mark.parametrize(
    ("gpus", "flags", "chosen", "expected"),
    [
        ("8.0", {}, "triton", [REPAIRED]),
        ("8.0", {"sglang_version": NEWER}, "triton", []),
        ("9.0", {}, "fa3", []),
        ("9.0", {"topk": 4}, "triton", [REPAIRED]),
        ("10.0", {}, "triton", [REPAIRED]),
        ("10.0", {"sglang_version": NEWER}, "fa4", []),
        ("10.0", {"sglang_version": NEWER, "attention_backend": "flashinfer"}, "fa4", [REPAIRED]),
    ],
)
def test_a_head_size_of_96_needs_a_kernel(gpus, flags, chosen, expected):
    backends, labels = choose(gpus, sinks=False, head_dim=96, **flags)
    assert (backends.attention_backend, labels) == (chosen, expected)


def test_one_split_flag_leaves_the_other_phase_a_backend():
    backends, labels = choose("9.0", decode_attention_backend="triton")
    assert (changed_arguments(backends), labels) == ({"attention_backend": "fa3"}, [REPAIRED])


@pytest.mark.parametrize("given", ["decode_attention_backend", "attention_backend"])
def test_trtllm_in_one_phase_gets_float32_sinks(given):
    backends, labels = choose("10.0", prefill_attention_backend="triton", **{given: "trtllm_mha"})
    assert (backends.attention_backend, *phases(backends)) == ("trtllm_mha", "triton", "trtllm_mha")
    assert labels == ([] if given == "attention_backend" else ["repaired[backend-sinks]"])


def test_the_other_phase_keeps_its_backend_when_the_sinks_take_the_shared_flag():
    backends, _ = choose("10.0", attention_backend="triton", decode_attention_backend="trtllm_mha")
    assert changed_arguments(backends)["prefill_attention_backend"] == "triton"


def test_on_sm120_trtllm_may_only_decode_from_an_fp8_cache():
    flags = {"attention_backend": "trtllm_mha", "kv_cache_dtype": "fp8_e4m3"}
    assert choose("12.0", **flags)[0].attention_backend == "triton"
    split, _ = choose("12.0", prefill_attention_backend="triton", **flags)
    assert phases(split) == ("triton", "trtllm_mha")


def test_no_installed_backend_is_an_error():
    assert choose("12.0", kernels=frozenset())[1] == ["error[backend]"]


def test_every_choice_runs_on_every_rank():
    hardware = ["8.0", "8.9", "9.0", "10.0", "12.0", "rocm", "8.0 9.0", "9.0 10.0"]
    for gpus, sinks, topk, pages, asked in itertools.product(
        hardware, (False, True), (1, 4), (1, 64), (None, *BACKENDS)
    ):
        backends, _ = choose(gpus, sinks=sinks, topk=topk, page_size=pages, attention_backend=asked)
        needs = Needs(sinks, sinks, topk > 1, pages)
        devices = frozenset(map(Device.parse, gpus.split()))
        assert obstacle(backends.attention_backend, needs, devices, Launch().kernels) is None
        if asked and obstacle(asked, needs, devices, Launch().kernels) is None:
            assert backends.attention_backend == asked
