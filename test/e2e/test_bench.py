"""`bench` and the demo's stream against real SGLang servers."""

import contextlib
import io
import json

import pytest
from rich.console import Console

from sgl_eagle3.bench.contenders import Lineup, started
from sgl_eagle3.bench.streaming import show_answer
from sgl_eagle3.cli.main import main
from sgl_eagle3.servers import fork_server
from sgl_eagle3.servers.server import wait_until_ready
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
    monkeypatch.setattr(fork_server, "quickest_spawn", lambda: contextlib.nullcontext(launch.fork))


def test_report(target, head, capsys):
    options = ["--limit=4", "--max-new-tokens=13", "--concurrency=1,4", "--search=1", "--json"]
    assert main(["bench", target, head, *options, *CHAIN, "--cuda-graph-bs-decode=1"]) == 0
    report = json.loads(capsys.readouterr().out)
    keys = ("concurrency", "server", "accept_length", "acceptance_by_position", "equal_outputs")
    drafting = (4, [1, 1, 1], 4)
    assert [tuple(each[key] for key in keys) for each in report["results"]] == [
        (concurrency, *row)
        for concurrency in (1, 4)
        for row in [("plain", None, [], 4), ("stock EAGLE3", *drafting), ("sgl-eagle3", *drafting)]
    ]
    assert all(each["first_token_ms"] > 0 < each["per_token_ms"] for each in report["results"])
    assert {name: state["mode"] for name, state in report["speculation"].items()} == {
        "sgl-eagle3": "graph"
    }
    assert [trial["steps"] for trial in report["search"]] == [3, 4]
    fastest = max(report["search"], key=lambda trial: trial["speedup"])
    assert report["best_flags"][:2] == ["--speculative-num-steps", str(fastest["steps"])]


def test_streamed_answer_marks_the_drafts(launch, target, head):
    console = Console(file=io.StringIO(), color_system=None)
    with started([Lineup.of(target, head, CHAIN).ours], launch.fork) as [server]:
        wait_until_ready(server)
        show_answer(server, "Hi", 13, console)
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


@pytest.mark.slow
def test_refused_flag_is_named(target, head, capsys):
    assert main(["bench", target, head, "--no-such-flag"]) == 1
    assert "unrecognized arguments: --no-such-flag" in capsys.readouterr().err
