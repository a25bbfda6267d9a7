"""`sgl-eagle3 bench` and `demo` as a user runs them, with a stand-in for SGLang."""

import io
import itertools
import json
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import ANY

import pytest
from rich.console import Console

from sgl_eagle3.bench import contenders, turns
from sgl_eagle3.bench.contenders import Lineup, started
from sgl_eagle3.check import Tree
from sgl_eagle3.cli import demo
from sgl_eagle3.cli.demo import show_answer
from sgl_eagle3.cli.main import main
from sgl_eagle3.servers.flags import tree_flags
from sgl_eagle3.servers.server import spawn_sglang, wait_until_ready
from support.fake_engine import eventually

ONE_SHAPE = "--stock-shapes=3/1/4"  # which needs no trial


@pytest.fixture(autouse=True)
def temporary_folder(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def bench(fake_engine, tmp_path):
    def bench(head, *options, prompts="a\nb\nc\n"):
        path = tmp_path / "prompts.txt"
        path.write_text(prompts)
        models = [fake_engine.model("target"), fake_engine.model(head)]
        stock = [] if "--no-stock" in options else [ONE_SHAPE]
        return main(["bench", *models, "--prompts", str(path), *stock, *options])

    return bench


@pytest.fixture
def running(fake_engine):
    lineup = Lineup.of("target", "sound")
    with started([lineup.plain, lineup.ours], spawn_sglang) as servers:
        wait_until_ready(*servers)
        yield servers


def test_json_report(bench, fake_engine, capsys, temporary_folder):
    options = ["--concurrency", "1,2", "--max-new-tokens", "10", "--tp", "2", "--json"]
    assert bench("sound", *options, prompts="abcdefghij\nklmnopqrst\nuuu\n") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["version"], report["prompts"]) == (1, {"ordinary": 2, "looping": 1})
    assert report["launch_flags"] == ["--tp", "2"]
    assert report["speculation"] == {"sgl-eagle3": {"mode": "graph", "findings": []}}
    keys = ("answers", "concurrency", "server", "accept_length", "equal_outputs")
    assert [tuple(each[key] for key in keys) for each in report["results"]] == [
        (kind, concurrency, server, accept_length, outputs)
        for kind, concurrency, outputs in [
            ("ordinary", 1, 2),
            ("ordinary", 2, 2),
            ("looping", 1, 1),
        ]
        for server, accept_length in [("plain", None), ("stock EAGLE3", 3), ("sgl-eagle3", 3)]
    ]
    # The stand-in's plain server takes at least 50 ms for its 10 tokens.
    plain, _, ours, *_ = report["results"]
    assert 0 < plain["tokens_per_second"] < 200 and plain["first_token_ms"] > 50
    assert ours["acceptance_by_position"] == [1, 1]
    stored = json.loads(Path(__file__).with_name("bench_version_1.json").read_text())
    assert stored.keys() <= report.keys() and stored["results"][0].keys() <= ours.keys()
    assert fake_engine.survivors() == []
    assert list(temporary_folder.iterdir()) == []


def requests_seen(fake_engine):
    return [entry for entry in fake_engine.entries("path") if entry["path"] == "/generate"]


def test_servers_are_warmed_and_take_turns_with_empty_caches(bench, fake_engine, capsys):
    assert bench("sound", "--limit", "2", "--repeats", "2", "--no-stock") == 0
    steps, salts = [], {}
    for entry in requests_seen(fake_engine)[2:]:  # the first two look for loops
        [token], sampling = entry["body"]["input_ids"], entry["body"]["sampling_params"]
        assert sampling["temperature"] == 0
        salt = salts.setdefault(entry["body"]["cache_salt"], len(salts))
        steps.append(f"{entry['server']}:{chr(token)}{sampling['max_new_tokens']}/{salt}")
    assert " ".join(steps) == (
        "plain:a24/0 ours:a24/1 "
        "plain:a128/2 ours:a128/2 ours:b128/2 plain:b128/2 "
        "ours:a128/3 plain:a128/3 plain:b128/3 ours:b128/3"
    )
    assert re.search(r"x \(\S+\) +\d+ +\S+ +2\.95 +4/4", capsys.readouterr().out)


def test_on_an_accelerator_one_server_runs_at_a_time(bench, fake_engine, monkeypatch, capsys):
    monkeypatch.setattr(contenders, "has_accelerator", lambda: True)
    assert bench("sound") == 0
    order = [entry["server"] for entry in fake_engine.entries("server")]
    assert [server for server, _ in itertools.groupby(order)] == ["plain", "stock", "ours"]
    assert "one after the other" in capsys.readouterr().out


def test_a_head_that_stock_refuses_is_still_measured(bench, capsys):
    assert bench("needs-us") == 0
    out = capsys.readouterr().out
    assert "stock EAGLE3 server did not start: ValueError: no such tensor" in out
    assert "Acceptance by position, sgl-eagle3: 1.00 1.00" in out


def test_a_tree_that_fails_in_the_search_costs_no_figures(bench, monkeypatch, capsys):
    of = Lineup.of
    monkeypatch.setattr(Lineup, "of", lambda *given: replace(of(*given), tree=Tree(3, 1, 4)))
    assert bench("falls-back-with-a-tree", "--no-stock", "--search=1", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert [trial["speedup"] for trial in report["search"]] == [ANY, None]
    assert report["search"][0]["tokens_per_second"] == report["results"][1]["tokens_per_second"]
    has_won = report["search"][0]["speedup"] > 1
    assert report["best_flags"] == (tree_flags(Tree(3, 1, 4)) if has_won else [])


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_search_that_plain_wins_recommends_nothing(bench, monkeypatch, capsys, is_alone):
    of, turn = Lineup.of, turns.Turn
    monkeypatch.setattr(Lineup, "of", lambda *given: replace(of(*given), tree=Tree(3, 1, 4)))
    monkeypatch.setattr(contenders, "has_accelerator", lambda: is_alone)
    monkeypatch.setattr(turns, "Turn", lambda *at: turn(*at[:4], 1 if at[0] == "plain" else 2))
    monkeypatch.setattr(turns, "_SECONDS_BETWEEN_LINES", 0)
    options = ["--no-stock", "--search=1", "--max-new-tokens=4"]
    assert bench("sound", *options, prompts="a\nb\nc\nd\n") == 0
    out, err = capsys.readouterr()
    assert out.count("tokens: 2.0 tokens/s against plain's 4.0, 0.50x (95%: 0.50 to 0.50)") == 2
    assert "No tree was faster than plain" in out and "Fastest" not in out
    # Off a terminal, too, the wait is not silent.
    assert "Answering each prompt once.\n  1 of 4" in err and "concurrency 1.\n  1 of" in err


def test_running_servers_gate_and_plot(running, tmp_path, capsys):
    picture, (plain, ours) = tmp_path / "plot.svg", [server.url for server in running]
    (tmp_path / "prompts.txt").write_text("a\nb\nc\n")
    gate = ["--prompts", str(tmp_path / "prompts.txt"), "--min-speedup=1"]
    assert main(["bench", *gate, "--plot", str(picture), "--url", plain, f"{ours}/v1/"]) == 0
    assert "requests in flight" in picture.read_text()
    assert main(["bench", *gate, "--url", ours, plain]) == 1
    assert "tokens/s) at concurrency 1 is below --min-speedup 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        "",
        "target",
        "--tp 2 target head",
        "target head --url http://127.0.0.1:1",
        "--url 127.0.0.1:1",
        "--url http://127.0.0.1:abc",
        "--url http://127.0.0.1:1 --min-speedup 1",
        "target head --plot figures.txt",
        "target head --concurrency 1,0",
        "target head --limit x",
        "target head --temperature -1",
        "target head --top-p 0.9",
        "target head --temperature 1 --top-p 1.5",
        "target head --context-file book.txt",
        "target head --stock-shapes 2/1",
        "target head --stock-shapes 2/1/8",
        "target head --stock-shapes 2/1/3 --no-stock",
        "--url http://127.0.0.1:1 --against other",
    ],
)
def test_wrong_usage(words):
    with pytest.raises(SystemExit) as exit:
        main(["bench", *words.split()])
    assert exit.value.code == 2


@pytest.mark.parametrize(
    ("head", "prompts", "expected"),
    [
        ("unusable", "a", "has no figures\nerror[fc-width]: too \\x1b[2J wide\n  remedy: swap it"),
        ("crashes", "a", "status 1 while starting:\n  ValueError: no such tensor\n"),
        ("dies", "a", "  RuntimeError: bad kernel\n"),
        ("aborts", "a", "the stock EAGLE3 server refused /generate: no room"),
        ("sound", "a" * 101, "longer than the context"),
    ],
)
def test_failures_give_the_cause_and_no_figures(
    bench, fake_engine, capsys, head, prompts, expected
):
    assert bench(head, "--json", prompts=prompts) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert expected in err
    assert fake_engine.survivors() == []


def test_log_of_a_failed_launch_is_kept(bench, capsys):
    bench("crashes")
    log = Path(re.search(r"the whole log is (\S+\.log)", capsys.readouterr().err)[1])
    assert "Traceback" in log.read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_all_servers_quietly(fake_engine, number):
    models = [fake_engine.model("target"), fake_engine.model("hangs")]
    command = [sys.executable, "-m", "sgl_eagle3", "bench", *models, ONE_SHAPE]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        # A background job inherits ignored signals.
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        assert eventually(lambda: len(fake_engine.entries("pids")) == 3)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == 128 + number
    assert fake_engine.survivors() == []


def test_demo_marks_drafts_and_compares(fake_engine, monkeypatch, capsys):
    monkeypatch.setattr(demo, "TARGET", fake_engine.model("target"))
    monkeypatch.setattr(demo, "_MEASURED_PROMPTS", 1)
    assert main(["demo", "--prompt", "abcdefg"]) == 0
    out = capsys.readouterr().out
    assert "\na«bc»d«ef»g«ab»c" in out
    assert "128 tokens in 44 passes" in out
    assert re.search(r" 2\.95 +1/1", out)


def test_answer_is_coloured_but_cannot_control_the_terminal(running, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard")
    show_answer(running[1], "[b]\x1b\u2028é!", 7, console)
    assert "[\x1b[1;32mb]\x1b[0m\\x1b\x1b[1;32m\\u2028é\x1b[0m!" in console.file.getvalue()


def test_print_head(capsys):
    assert main(["demo", "--print-head"]) == 0
    assert capsys.readouterr().out.endswith("/sgl_eagle3/heads/smollm2-135m-instruct\n")


def test_keys_stay_out_of_the_report(bench, capsys):
    assert bench("head", "--no-stock", "--json", "--admin-api-key", "sk-hunter2") == 0
    assert json.loads(capsys.readouterr().out)["launch_flags"] == ["--admin-api-key", "***"]


def test_keys_stay_out_of_why_stock_did_not_start(bench, capsys):
    assert bench("needs-us", "--limit=1", "--api-kye", "tensor") == 0
    assert "did not start: ValueError: no such ***" in capsys.readouterr().out


def test_keys_stay_out_of_a_servers_last_words(bench, capsys):
    # The fake server's last words are "no such tensor".
    assert bench("crashes", "--no-stock", "--api-kye", "tensor") == 1
    assert "ValueError: no such ***" in capsys.readouterr().err
