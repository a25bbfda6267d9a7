"""`sgl_eagle3.testing`, as a user's own CI calls it."""

import contextlib
import json

import pytest

from sgl_eagle3.check import check
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.errors import UserError
from sgl_eagle3.testing import assert_lossless, lossless, write_miniatures


@pytest.fixture(autouse=True)
def forked(launch, monkeypatch):
    monkeypatch.setattr(lossless, "quickest_spawn", lambda: contextlib.nullcontext(launch.fork))


def test_a_real_pair_keeps_its_depth_taps_and_tree(tmp_path):
    target, head = write_miniatures(local_folder(TARGET), HEAD, tmp_path)
    small, real = check(str(target), str(head)).plan, check(TARGET, str(HEAD)).plan
    assert (small.target_layers, small.taps, small.tree) == (30, real.taps, real.tree)
    assert small.hidden_size == 64
    production = ("--attention-backend", "fa3", "--kv-cache-dtype=fp8_e4m3", "--dtype", "bfloat16")
    with pytest.warns(UserWarning, match="lossy by design") as said:
        assert_lossless(target, head, *production)
    assert {str(each.message).split()[0] for each in said} >= {"--kv-cache-dtype", "--dtype"}


@pytest.mark.slow
def test_gpt_oss_with_a_narrow_head_on_two_ranks(target_of, head_of, tmp_path):
    odd = {"hidden_size": 32, "embedding": "head", "switches": ("norm_output",), "updates": 0}
    given = target_of("gpt_oss").folder, head_of("gpt_oss", **odd).folder
    target, head = write_miniatures(*given, tmp_path)
    small = check(str(target), str(head)).plan
    assert small.hidden_size < small.target_hidden_size and small.switches == ("norm_output",)
    assert "sliding_attention" in json.loads((target / "config.json").read_text())["layer_types"]
    assert_lossless(target, head, "--tp-size", "2")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gemma4_text", "glm4_moe", "deepseek_v3"])
def test_other_families_and_the_text_part_of_a_vision_target(target_of, head_of, tmp_path, family):
    given = target_of(family).folder, head_of(family, updates=0).folder
    assert_lossless(*write_miniatures(*given, tmp_path))


def test_a_target_that_only_a_gpu_can_serve_is_refused(target_of, head_of, tmp_path):
    with pytest.raises(UserError, match="linear attention only on a GPU"):
        write_miniatures(
            target_of("qwen3_5").folder, head_of("qwen3_5", updates=0).folder, tmp_path
        )


def test_a_fallback_and_wrong_tokens_fail(target, head, tmp_path):
    with pytest.raises(AssertionError, match="not speculating"):
        assert_lossless(target.folder, HEAD)
    with pytest.raises(AssertionError, match="not close"):
        assert_lossless(
            target.folder, head.folder, "--json-model-override-args", '{"rms_norm_eps": 0.5}'
        )


def test_a_useless_head_fails(target, head_of):
    with pytest.raises(AssertionError, match="no better than chance"):
        assert_lossless(target.folder, head_of("llama", updates=0).folder)


def test_refusals_write_nothing(target, head, tmp_path):
    with pytest.raises(UserError, match="fc-width"):
        write_miniatures(target.folder, HEAD, tmp_path)
    (tmp_path / "head").mkdir()
    with pytest.raises(UserError, match="exists already"):
        write_miniatures(target.folder, head.folder, tmp_path)
    assert not (tmp_path / "target").exists()
