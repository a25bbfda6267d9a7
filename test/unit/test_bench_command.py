"""`sgl-eagle3 bench` and `demo` as a user runs them, with a stand-in for SGLang."""

import io
import json
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from rich.console import Console

from sgl_eagle3.bench.pair import start_pair
from sgl_eagle3.bench.streaming import show_answer
from sgl_eagle3.cli import demo
from sgl_eagle3.cli.main import main
from support.fake_engine import eventually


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
        return main(["bench", *models, "--prompts", str(path), *options])

    return bench


def test_json_report(bench, fake_engine, capsys, temporary_folder):
    options = ["--concurrency", "1,2", "--max-new-tokens", "10", "--tp", "2", "--json"]
    assert bench("sound", *options) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["version"], report["mode"], report["prompts"]) == (1, "graph", 3)
    assert report["launch_flags"] == ["--tp", "2"]
    assert [
        (each["concurrency"], each["accept_length"], each["equal_outputs"], each["outputs"])
        for each in report["results"]
    ] == [(1, 10 / 3, 3, 3), (2, 10 / 3, 4, 4)]
    # The stand-in's plain server takes at least 50 ms for its 10 tokens.
    assert 0 < report["results"][0]["plain_tokens_per_second"] < 200
    assert fake_engine.survivors() == []
    assert list(temporary_folder.iterdir()) == []


def test_servers_are_warmed_flushed_and_alternated(bench, fake_engine, capsys):
    assert bench("sound", "--limit", "2", "--repeats", "2") == 0
    steps = []
    for entry in fake_engine.entries("path"):
        if entry["path"] == "/generate":
            [[token]], sampling = entry["body"]["input_ids"], entry["body"]["sampling_params"]
            assert sampling["temperature"] == 0
            steps.append(f"{entry['server']}:{chr(token)}{sampling['max_new_tokens']}")
        elif entry["path"] == "/flush_cache":
            steps.append(f"{entry['server']}:flush")
    assert " ".join(steps) == (
        "plain:a16 eagle3:a16 "
        "plain:flush eagle3:flush plain:a128 eagle3:a128 eagle3:b128 plain:b128 "
        "plain:flush eagle3:flush eagle3:a128 plain:a128 plain:b128 eagle3:b128"
    )
    out = capsys.readouterr().out
    assert re.search(r"x +2\.98 +4/4", out)
    assert "Speedup per repeat at concurrency 1" in out


@pytest.mark.parametrize(
    ("head", "prompts", "expected"),
    [
        ("unusable", "a", "has no figures\nerror[fc-width]: too \\x1b[2J wide\n  remedy: swap it"),
        ("crashes", "a", "status 1 while starting:\n  ValueError: no such tensor\n"),
        ("dies", "a", "  RuntimeError: bad kernel\n"),
        ("aborts", "a", "the EAGLE3 server refused /generate: no room"),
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
def test_a_signal_ends_both_servers_quietly(fake_engine, number):
    models = [fake_engine.model("target"), fake_engine.model("hangs")]
    command = [sys.executable, "-m", "sgl_eagle3", "bench", *models]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        # A background job inherits ignored signals.
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        assert eventually(lambda: len(fake_engine.entries("pids")) == 2)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == 128 + number
    assert fake_engine.survivors() == []


@pytest.mark.parametrize("option", [["--concurrency", "1,0"], ["--limit", "x"]])
def test_counts_must_be_positive(option):
    with pytest.raises(SystemExit) as exit:
        main(["bench", "target", "head", *option])
    assert exit.value.code == 2


def test_demo_marks_drafts_and_compares(fake_engine, monkeypatch, capsys):
    monkeypatch.setattr(demo, "TARGET", fake_engine.model("target"))
    monkeypatch.setattr(demo, "_MEASURED_PROMPTS", 1)
    assert main(["demo", "--prompt", "abcdefg"]) == 0
    out = capsys.readouterr().out
    assert "\na«bc»d«ef»g«ab»c" in out
    assert "127 tokens in 43 passes" in out
    assert re.search(r"x +2\.98 +1/1", out)


def test_answer_is_coloured_but_cannot_control_the_terminal(fake_engine, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    console = Console(file=io.StringIO(), force_terminal=True, color_system="standard")
    with start_pair("target", "sound") as pair:
        pair.wait_until_ready()
        show_answer(pair.eagle3, "[b]\x1b\u2028é!", 7, console)
    assert "[\x1b[1;32mb]\x1b[0m\\x1b\x1b[1;32m\\u2028é\x1b[0m!" in console.file.getvalue()


def test_print_head(capsys):
    assert main(["demo", "--print-head"]) == 0
    assert capsys.readouterr().out.endswith("/sgl_eagle3/heads/smollm2-135m-instruct\n")
