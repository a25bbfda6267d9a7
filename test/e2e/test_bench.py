"""`bench` and the demo's stream against real SGLang servers."""

import functools
import io
import json

import pytest
from rich.console import Console

from sgl_eagle3.bench import pair
from sgl_eagle3.bench.streaming import show_answer
from sgl_eagle3.cli.main import main
from support.echo_models import ECHOED, write_echo_head, write_echo_target

# With every draft accepted, 13 tokens take the prefill and three verifications.
CHAIN = [
    "--speculative-num-steps=3",
    "--speculative-eagle-topk=1",
    "--speculative-num-draft-tokens=4",
]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_echo_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return write_echo_head(tmp_path_factory.mktemp("head"))


@pytest.fixture(autouse=True)
def forked_launches(launch, monkeypatch):
    monkeypatch.setattr(pair, "start_pair", functools.partial(pair.start_pair, spawn=launch.fork))


def test_report(target, head, capsys):
    options = ["--limit=4", "--max-new-tokens=13", "--concurrency=1,4", "--repeats=2", "--json"]
    assert main(["bench", target, head, *options, *CHAIN]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [
        (each["concurrency"], each["accept_length"], each["equal_outputs"], each["outputs"])
        for each in report["results"]
    ] == [(1, 13 / 3, 8, 8), (4, 13 / 3, 8, 8)]
    assert report["mode"] == "graph"


def test_streamed_answer_marks_the_drafts(target, head):
    console = Console(file=io.StringIO(), color_system=None)
    with pair.start_pair(target, head, CHAIN) as servers:
        servers.wait_until_ready()
        show_answer(servers.eagle3, "Hi", 13, console)
    *_, answer, summary = console.file.getvalue().split("\n\n")
    assert answer.replace("«", "").replace("»", "") == ECHOED * 13
    assert summary.startswith("13 tokens in 4 passes")
    # A busy machine merges steps on the way, and the summary then says so.
    assert answer == ECHOED + f"«{ECHOED * 3}»{ECHOED}" * 3 or "merged" in summary


def test_no_figures_for_a_head_that_does_not_fit(target, tmp_path, capsys):
    assert main(["bench", target, write_echo_head(tmp_path, target_hidden=96), "--json"]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert "fell back to plain decoding" in err
    assert "error[fc-width]" in err


def test_refused_flag_is_named(target, head, capsys):
    assert main(["bench", target, head, "--no-such-flag"]) == 1
    assert "unrecognized arguments: --no-such-flag" in capsys.readouterr().err
