"""A recommended window is applied where the launch allows it, and changes nothing else."""

import json
from dataclasses import replace

import pytest

from sgl_eagle3.cli.main import main
from sgl_eagle3.launch.flags import parse_launch_flags
from sgl_eagle3.launch.settings import RECOMMENDED_WINDOW
from support.checkpoints import Pair

CHAIN, TREE = {"speculative_eagle_topk": 1}, {"speculative_eagle_topk": 4}


@pytest.fixture
def pair(tmp_path):
    return Pair.sound(tmp_path).with_head_dim(64)


def recommending(pair, window=16):
    pair.config["eagle_config"] = {"recommended_window": window}
    return pair


@pytest.mark.parametrize(
    ("gpu", "flags", "obstacle"),
    [
        (None, {}, None),
        (None, {"device": "cpu"}, None),
        ("8.0", {}, "flashinfer cannot"),
        ("8.0", {"sglang_version": (1, 0, 1)}, None),
        ("8.0", {"speculative_draft_attention_backend": "triton", **TREE}, None),
        ("9.0", CHAIN, None),
        ("9.0", {"attention_backend": "fa3", **TREE}, "a tree's first branches"),
        ("9.0", {"decode_attention_backend": "flashinfer", **CHAIN}, "flashinfer cannot"),
        ("10.0", CHAIN, "trtllm_mha cannot"),
        ("gfx942", CHAIN, "aiter is not known"),
    ],
)
def test_the_launch_is_otherwise_that_of_a_head_without_one(pair, gpu, flags, obstacle):
    flags = flags | {"gpus": (gpu,) if gpu else ()}
    usual, report = pair.report(**flags), recommending(pair).report(**flags)
    assert replace(report.plan, recommended_window=None, draft_window=None) == usual.plan
    assert report.plan.window == (None if obstacle else 16)
    news = [finding for finding in report.findings if finding not in usual.findings]
    assert [(each.code, obstacle in each.message) for each in news] == (
        [("window-unused", True)] if obstacle else []
    )


@pytest.mark.parametrize("gpu", ["8.0", "10.0"])
def test_a_blank_head_goes_without_and_passes_the_strict_check(pair, gpu):
    assert not recommending(pair).report(gpus=(gpu,), **CHAIN).passes_strictly
    pair.config["eagle_config"]["provenance"] = {"blank": True}
    report = pair.report(gpus=(gpu,), **CHAIN)
    assert report.passes_strictly and report.plan.window is None
    assert report.findings[-1].code == "window-unused"


def test_the_flag_wins_then_the_recommendation_then_the_heads_own(pair, monkeypatch):
    recommending(pair).config |= {"sliding_window": 64, "use_sliding_window": True}
    assert pair.plan(speculative_draft_window_size=99).window == 100
    assert pair.plan().window == 16
    monkeypatch.setenv(RECOMMENDED_WINDOW, "0")
    takes = parse_launch_flags([]).takes_recommended_window
    assert pair.plan(takes_recommended_window=takes).window == 64


@pytest.mark.parametrize("window", [1, 0, "wide"])
def test_a_senseless_one_is_named(pair, window):
    [finding] = recommending(pair, window).report().findings
    assert finding.code == "config-invalid" and "recommended_window" in finding.message


@pytest.mark.parametrize("engine", ["sglang", "speculators"])
def test_no_other_engine_is_bound_to_it(pair, tmp_path, capsys, engine):
    paths, out = map(str, recommending(pair).write().paths), tmp_path / "out"
    assert main(["convert", *paths, "--to", engine, "--out", str(out)]) == 0
    config = (out / "config.json").read_text()
    assert "sliding" not in config and "a window of 16" in capsys.readouterr().out
    if engine == "sglang":
        assert json.loads(config)["eagle_config"]["recommended_window"] == 16
