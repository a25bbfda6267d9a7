"""Lookup and the governor: `check` judges them by the server's own rules."""

import os
from unittest import mock

import pytest

from sgl_eagle3.check import Launch, check
from sgl_eagle3.check.features import steers
from sgl_eagle3.cli.main import main

GOVERNOR = "--eagle3-governor on"


@pytest.mark.parametrize(
    ("before", "flags", "obstacle"),
    [
        ("", GOVERNOR, None),
        ("", "--enable-lora", None),
        ("", "--eagle3-lookup on --enable-lora", None),
        ("", f"{GOVERNOR} --enable-lora", "LoRA"),
        ("", f"{GOVERNOR} --lora-paths a=b c=d", "LoRA"),
        ("", f"{GOVERNOR} --enable-hisparse", "--enable-hisparse"),
        ("", f"{GOVERNOR} --speculative-adaptive", "--speculative-adaptive"),
        ("", "--eagle3-lookup on --tp 2 --dp 2 --enable-dp-attention", "DP attention"),
        ("SGL_EAGLE3_GOVERNOR=on", "--enable-lora", "LoRA"),
        ("SGL_EAGLE3_GOVERNOR=on", "--enable-lora --eagle3-governor off", None),
    ],
)
def test_strict_fails_on_what_would_stay_off(pair, capsys, before, flags, obstacle):
    words = [*before.split(), *pair.write().paths, *flags.split(), "--gpus", "H100", "--strict"]
    with mock.patch.dict(os.environ):  # the check sets the line's variables
        assert main(["check", *words]) == bool(obstacle)
    out = capsys.readouterr().out
    assert (f"cannot work with {obstacle}" in out) == ("not-steered" in out) == bool(obstacle)


@pytest.mark.parametrize(
    ("flags", "runs"),
    [
        ({}, False),
        ({"device": "cpu"}, True),
        ({"device": "cpu", "speculative_algorithm": "NEXTN"}, False),
        ({"eagle3_governor": "on", "speculative_algorithm": "nextn"}, True),
        ({"eagle3_governor": "on", "mtp_architecture": "Ernie5_5_MoeForCausalLM"}, False),
    ],
)
def test_only_eagle3_on_a_cpu_is_steered_unasked(flags, runs):
    assert steers("governor", Launch(**flags)) == runs


@pytest.mark.parametrize(
    ("flags", "obstacle"),
    [
        ({"enable_multi_layer_eagle": True}, "multi-layer EAGLE"),
        ({"speculative_algorithm": "FROZEN_KV_MTP"}, "the algorithm FROZEN_KV_MTP"),
        ({"pp_size": 2}, "pipeline parallelism"),
    ],
)
def test_an_mtp_launch_on_another_worker_is_told(flags, obstacle):
    launch = Launch(**{"speculative_algorithm": "EAGLE", "eagle3_lookup": "on"} | flags)
    [finding] = check("unread", None, launch).findings
    assert finding.code == "not-steered" and finding.message.endswith(obstacle)
