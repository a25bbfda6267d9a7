"""`sgl-eagle3 check`, as a user types it."""

import json
import subprocess
import sys

import pytest

from sgl_eagle3.check import Launch
from sgl_eagle3.cli.main import main
from sgl_eagle3.launch.flags import parse_launch_flags
from sgl_eagle3.launch.settings import TREE_WINDOW


def test_pasted_flags_are_read_and_the_others_ignored():
    pasted = (
        "--model-path m --port 30000 --tp=2 --trust-remote-code --speculative-algo EAGLE "
        "--cuda-graph-bs 1 2 --context-length 32k --enable-dp-attention --dp 2 --dtype half"
    )
    assert parse_launch_flags(pasted.split()) == Launch(
        tp_size=2,
        speculative_algorithm="EAGLE",
        context_length=32000,
        enable_dp_attention=True,
        dp_size=2,
        dtype="half",
    )


def test_the_report_in_words(pair, capsys):
    assert main(["check", *pair.write().paths, "--gpus", "9.0"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "taps       inputs of layers [2, 6, 9] of 12 (the default, by guess), 96 wide" in lines
    assert "attention  target fa3, draft fa3" in lines
    assert lines[-1] == "ok: this head fits this target"


def test_ignored_flags_are_named_so_that_a_typo_shows(pair, capsys):
    assert main(["check", *pair.write().paths, "--gpu", "9.0", "--tp", "2", "--jsno"]) == 0
    assert capsys.readouterr().err == "ignored: --gpu --jsno\n"


def test_an_unusable_head_exits_with_1_and_prints_only_json(pair, capsys):
    assert main(["check", *pair.write().paths, "--tp-size", "3", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["verdict"], report["plan"]) == ("unusable", None)


@pytest.mark.parametrize("flags", ["--tp-size 0", "--tp-size two", "--dtype int3", "--page-size"])
def test_a_wrong_flag_exits_with_2(pair, capsys, flags):
    assert main(["check", *pair.write().paths, *flags.split()]) == 2
    assert flags.split()[0] in capsys.readouterr().err


def test_a_wrong_gpu_exits_with_2(pair, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *pair.write().paths, "--gpus", "H1000"])
    assert "did you mean H100? Give a name" in capsys.readouterr().err


def test_checking_folders_imports_nothing_heavy(pair):
    script = (
        "import sys; from sgl_eagle3.cli.main import main; main(sys.argv[1:]);"
        "print({'torch', 'numpy', 'huggingface_hub', 'sglang'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, "check", *pair.write().paths]
    assert subprocess.check_output(command, text=True).endswith("this target\nset()\n")


def test_a_gpt_oss_tree_is_offered_the_correction_until_it_is_on(pair, capsys, monkeypatch):
    pair.target["model_type"] = "gpt_oss"
    command = ["check", *pair.write().paths, "--speculative-eagle-topk", "4"]
    for value, offered in (("", True), ("1", False)):
        monkeypatch.setenv(TREE_WINDOW, value)
        main(command)
        assert (f"with {TREE_WINDOW}=1" in capsys.readouterr().out) is offered
