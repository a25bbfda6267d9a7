"""`init`, and what the other commands make of a blank head."""

import shlex
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from sgl_eagle3.check import Launch, check
from sgl_eagle3.check.replacement import read_replacement
from sgl_eagle3.checkpoint import Tree
from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.cli.main import main
from support import tiny
from support.local_hub import serving


def init(target, out, *options):
    return main(["init", str(target), "--out", str(out), *options])


@pytest.fixture
def blank(target, tmp_path):
    assert init(target.folder, tmp_path / "blank", "--draft-vocab-size=200", "--taps=1,3") == 0
    return tmp_path / "blank"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_it_passes_the_strict_check_with_weights_that_fp8_can_scale(target, tmp_path, dtype):
    model = tiny.edited_copy(target.folder, tmp_path / "model", lambda c: c | {"dtype": dtype})
    assert init(model, out := tmp_path / "blank", "--draft-vocab-size=200") == 0
    for launch in (Launch(device="cpu"), Launch(gpus=("9.0",))):
        report = check(str(model), str(out), launch)
        assert report.verdict == "ok" and report.passes_strictly and report.plan.window == 512
    assert report.plan.recommended == Tree.chain(3)
    assert report.plan.recommended_largest == Tree(3, 4, 8)
    for name, weight in tiny.without(load_file(out / "model.safetensors"), "d2t", "t2d").items():
        assert weight.dtype == getattr(torch, dtype)
        assert weight.abs().unique().tolist() == [1 if "norm" in name else 2**-10]


def test_every_replica_gets_the_same_head(target, blank, tmp_path):
    init(target.folder, tmp_path / "again", "--draft-vocab-size=200", "--taps=1,3")
    assert identify(tmp_path / "again").id == identify(blank).id
    provenance = tiny.without(identify(blank).provenance, "date")
    assert provenance == {"version": "1", "blank": True, "history": []}


def test_only_the_config_of_a_hub_target_is_fetched(target, tmp_path, monkeypatch):
    with serving(target.folder, tmp_path / "cache", monkeypatch) as hub:
        assert init("owner/head", tmp_path / "blank") == 0
    assert 0 < hub.bytes_sent < 2 * (target.folder / "config.json").stat().st_size


def test_it_needs_no_torch_and_prints_a_launch_line_that_checks(target, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from sgl_eagle3.cli.main import main"
    words = ["init", target.folder, "--out", tmp_path / "a head", "--window=0"]
    out = subprocess.check_output([sys.executable, "-c", f"{script}; main()", *words], text=True)
    launch = shlex.split(out.split("\n\n")[1].replace("\\\n", ""))
    assert str(tmp_path / "a head") in launch
    assert main(["check", *launch[3:], "--gpus", "H100", "--strict"]) == 0
    assert check(str(target.folder), str(tmp_path / "a head")).plan.window is None


def test_the_suggested_commands_keep_text_off_the_disk_and_the_key_off_the_line(
    target, tmp_path, capsys
):
    assert init(target.folder, tmp_path / "head") == 0
    said = capsys.readouterr().out
    assert "--eagle3-record memory" in said and "api-key" not in said


def test_bad_input_is_refused_and_no_head_is_overwritten(target, blank, tmp_path, capsys):
    before, new = identify(blank), tmp_path / "new"
    for words, cause in (
        ((target.folder, blank), "already holds something"),
        ((blank, new), "is itself a draft head"),
        ((tmp_path / "absent", new), "there is no folder"),
        ((target.folder, new, "--taps=2,99"), "do not fit a target of 8 layers"),
        ((target.folder, new, "--draft-vocab-size=3"), "too small"),
    ):
        assert init(*words) == 1 and cause in capsys.readouterr().err
    assert identify(blank) == before and not new.exists()


@pytest.mark.parametrize("command", ["probe", "convert"])
def test_no_copy_passes_for_a_trained_head(target, blank, tmp_path, capsys, command):
    assert main([command, str(target.folder), str(blank), "--out", str(tmp_path / "copy")]) == 1
    assert not (tmp_path / "copy").exists()
    assert "is blank" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "obstacle"),
    [
        ({}, None),
        ({"speculative_adaptive": True}, None),
        ({"enable_lora": True}, "LoRA"),
        ({"eagle3_governor": "off"}, "--eagle3-governor off"),
    ],
)
def test_a_launch_that_must_draft_with_it_is_told(target, blank, flags, obstacle):
    report = check(str(target.folder), str(blank), Launch(gpus=("9.0",), **flags))
    told = [(each.code, f"with {obstacle} " in each.message) for each in report.findings]
    assert told == [("blank-drafts", True)] * bool(obstacle)


def test_training_from_it_starts_a_head_that_can_replace_it(target, blank, train, tmp_path, capsys):
    assert train(out := tmp_path / "head", "--from", blank) == 0
    assert "at the start" not in capsys.readouterr().out
    served, trained = (check(str(target.folder), str(head)).plan for head in (blank, out))
    assert served.blank and not trained.blank and trained.recommended_window == 512
    new = read_replacement(str(target.folder), str(out), None, Launch(), served)
    assert new.findings == () and new.target_ids != list(range(200))
