"""What a pipeline relies on: the unchecked never passes as fine, and no key is printed."""

import json
import os
import shlex

import pytest

from sgl_eagle3.check import Launch, check
from sgl_eagle3.cli.main import main
from sgl_eagle3.launch.options import redacted

KEY = "sk-hunter2"
LINE = "sglang serve {target} --speculative-draft-model-path {head}"
EAGLE3 = f"{LINE} --speculative-algo EAGLE3"


@pytest.fixture
def run(pair, capsys, monkeypatch):
    """Gives the exit status and all that was printed."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    target, head = pair.write().paths

    def run(line):
        try:
            status = main(shlex.split(line.format(target=target, head=head)))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("arguments", "codes", "skipped"),
    [
        ("{target} {head} --gpus 8xH100", [], []),
        (f"--gpus h100 'A=1 {EAGLE3}'", [], []),
        ("{target} --speculative-draft-model {head} --device cpu", [], []),
        ("{target} {head} --gpus H100 --context-length 1k", ["context"], []),
        ("{target} {head}", [], ["backends"]),
        ("{target} {head} --device npu", [], ["backends"]),
        ("{target} {head} --load-format dummy", ["not-checked"], ["head"]),
        ("{target} {head} --speculative-algorithm NGRAM", [], ["head"]),
        ("sglang serve {target}", [], ["head"]),
        ("{target} {head} --speculative-algo EAGLE-3", ["unknown-value"], ["flags", "head"]),
        ("{target} {head} --gpus H100 --tp-szie 3", ["unknown-flag"], ["flags"]),
        (f"--gpus H100 {LINE}", ["no-algorithm"], []),
        (f"--gpus H100 SGL_EAGLE3=0 {EAGLE3}", ["plugin-off"], []),
    ],
)
def test_strict_passes_only_what_was_checked_and_found_fine(run, arguments, codes, skipped):
    status, out, _ = run(f"check {arguments} --json")
    report = json.loads(out)
    assert status == 0
    assert [finding["code"] for finding in report["findings"]] == codes
    assert [each["part"] for each in report["skipped"]] == skipped

    status, out, err = run(f"check --strict {arguments}")
    fails = bool(skipped or codes not in ([], ["context"]))
    assert (status, "--strict fails on" in err) == (fails, fails)
    assert all(f"not checked ({part}): " in out for part in skipped)


def test_a_file_is_judged_like_the_line(run, tmp_path, pair):
    file = tmp_path / "launch.yaml"
    file.write_text(
        "model-path: {}\nspeculative-draft-model-path: {}\n".format(*pair.paths)
        + "speculative-algorithm: EAGLE3\ntensor-parallel-size: 3\n"
    )
    assert run(f"check sglang serve --config {file}") == run("check {target} {head} --tp 3")
    assert run(f"check --config {file}")[0] == 1
    assert run(f"check --config {file} --tp 2")[0] == 0


def test_a_variable_on_the_line_counts(run, pair):
    pair.target["model_type"] = "gpt_oss"
    pair.write()
    tree = f"{EAGLE3} --speculative-eagle-topk 4"
    assert "with SGL_EAGLE3_TREE_WINDOW=1" in run(f"check '{tree}'")[1]
    assert "with SGL_EAGLE3_TREE_WINDOW=1" not in run(f"check 'SGL_EAGLE3_TREE_WINDOW=1 {tree}'")[1]


@pytest.fixture
def gate(run):
    return lambda script: run(
        "check --strict --gpus H100 "
        + shlex.quote(script).replace("{", "{{").replace("}", "}}").replace("@", EAGLE3)
    )


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("if true; then TP=3; else TP=2; fi\n@ --tp $TP", "line 1: control flow (if)"),
        ("TP=2\n[ -d /x ] && TP=3\n@ --tp $TP", "control flow (&&, ||, | or &) decides on line 2"),
        ("serve() {\n @\n}\nserve", "a function"),
        ("MORE=(--tp 3)\n@", "an array"),
        ("N=$((1 + 2))\n@ --tp $N", "arithmetic"),
        ("N=$(nproc)\n@ --tp $N", "a command substitution on line 1"),
        ("@ $MORE_FLAGS", "the unset variable MORE_FLAGS"),
        ("@ --tp ${1:-2}", "an argument of the script"),
        ("source settings.sh\n@", "another file"),
        ("cat > run.sh <<END\n@\nEND", "a here-document"),
        ("@ \\ \n --tp 2", "a space after a backslash"),
        ("@ \\ # two\n --tp 2", "a space after a backslash"),
        ("#!/bin/sh\n@\n --tp 2", "line 3 begins with a flag"),
        ("@ \\\n # --dp 2 \\\n --tp 2", "line 3 begins with a flag"),
        ("@ \\\r\n --tp 2\r\n", "a Windows line end"),
        ("command:\n  - sglang\n  - serve\n", "YAML"),
        ("environment:\n  SGL_EAGLE3: 0\ncommand: >\n  @\n  --tp 2", "YAML"),
        ('["python", "-m", "sglang.launch_server", "--tp", "2"]', "a manifest"),
        ("ENV SGL_EAGLE3=0\nCMD @", "a Dockerfile"),
        ("[Service]\nEnvironment=SGL_EAGLE3=0\nExecStart=/bin/env @", "a service file"),
        ("export SGL_EAGLE3=$(cat switch)\n@", "which decides SGL_EAGLE3"),
        ("export SGL_EAGLE3_LOOKUP=on\nsudo @", "what `sudo` passes on"),
        ("export $(cat .env)\n@", "after `export`"),
        ("exit\n@", "ends the script"),
    ],
)
def test_what_is_not_read_is_named_and_gives_no_verdict(gate, script, named):
    status, out, err = gate(script)
    assert (status, out) == (2, "") and named in err


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("@ --host $(hostname -I | cut -f1)", "a command substitution on line 1 is not read"),
        ("@ --host <your host>", "a placeholder on line 1 is not read"),
        ("docker run --env-file .env image @", "--env-file is not read"),
        ('MORE="--tp 2"\n@ "$MORE"', "unknown-flag"),
        ("export SGL_EAGLE3=0\n@", "plugin-off"),
        ("SGLANG_PLUGINS=mine @", "plugin-off"),
        ("systemd-run --setenv=SGL_EAGLE3=0 @", "`systemd-run` does to the launch is not read"),
        ("nohup dotenv -f x run -- @", "`dotenv`"),
        ("direnv exec . @", "`direnv`"),
        ("docker run image @", "the image's own"),
        ("docker run -v /:/ --mount type=bind,src=/a,dst=/b image @", "--mount is not read"),
        ("@ --grpc-mode", "error[not-exact]"),
        ("@ --smg-grpc-mode", "error[not-exact]"),
    ],
)
def test_a_doubt_that_leaves_the_head_judged_still_closes_the_gate(gate, script, named):
    status, out, _ = gate(script)
    assert status == 1 and named in out


@pytest.mark.parametrize(
    "script",
    [
        '@ --api-key "$(cat /run/secrets/k)" --admin-api-key "$NOT_SET"',
        "SGLANG_PLUGINS='mine, sgl_eagle3' @",
        "exec nohup timeout 1h nice -n 5 uv run @",
    ],
)
def test_keys_and_harmless_wrappers_leave_the_gate_open(gate, script):
    assert gate(script)[0] == 0


def test_a_containers_paths_are_followed_to_the_host(run):
    def status(mounts, head):
        launch = f"sglang serve /m --speculative-algo EAGLE3 --speculative-draft-model-path={head}"
        line = f"docker run -v {{target}}:/m {mounts} image {launch}"
        return run(f"check --strict --gpus H100 '{line}'")[0]

    assert status("--volume={head}:/m/head:ro", "/m/head") == 0
    assert status("-v {target}/absent:{head}", "{head}") == 1
    assert status("-v named:/heads", "/heads/a") == 2


def test_a_simulated_accept_length_counts_once_it_is_exported(gate):
    assert gate("SGLANG_SIMULATE_ACC_LEN=2.5\n@")[0] == 0
    status, out, _ = gate("export SGLANG_SIMULATE_ACC_LEN=2.5\n@")
    assert status == 1 and "SGLANG_SIMULATE_ACC_LEN" in out


def test_an_unknown_that_never_reaches_the_launch_leaves_the_gate_open(gate):
    script = """#!/usr/bin/env bash
set -euo pipefail
HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
export PYTHONPATH=$HERE:$PYTHONPATH
SGL_EAGLE3=0
mkdir -p "$HERE/logs" || exit 1
CUDA_VISIBLE_DEVICES=$1 @ > "$HERE/logs/$(date +%F).log" 2>&1
"""
    assert gate(script)[0] == 0


def test_relative_paths_begin_where_the_script_goes(gate, tmp_path, monkeypatch):
    (tmp_path / "there").mkdir()
    (tmp_path / "launch.yaml").write_text("tp-size: 2")
    (tmp_path / "there/launch.yaml").write_text("tp-size: 3")
    monkeypatch.chdir(tmp_path)
    assert gate("@ --config launch.yaml")[0] == 0
    assert "error[tp-size]" in gate("cd there\n@ --config launch.yaml")[1]
    assert "the folder of `cd`" in gate("cd $(dirname $0)\n@ --config launch.yaml")[1]


@pytest.mark.parametrize(
    "arguments", ["", "{target}", "--tp 2 {target} {head}", "{target} {head} --eagle3-lookup yes"]
)
def test_wrong_usage(run, arguments):
    assert run(f"check {arguments}")[:2] == (2, "")


@pytest.mark.parametrize(
    ("field", "value", "meant"),
    [
        ("speculative_algorithm", "EAGEL3", "EAGLE3"),
        ("attention_backend", "FA3", "fa3"),
        ("speculative_draft_attention_backend", "trtllm-mha", "trtllm_mha"),
    ],
)
def test_python_callers_hear_of_a_misspelling(pair, field, value, meant):
    report = check(*pair.write().paths, Launch(**{field: value}, gpus=("9.0",)))
    assert (report.findings[0].remedy, report.passes_strictly) == (f"did you mean {meant}?", False)


@pytest.mark.parametrize(
    "line",
    [
        *(
            f"check {{target}} {{head}} {flags}"
            for flags in (
                f"--api-key {KEY}",
                f"--api={KEY} --json",
                f"--api-kye {KEY} --json",
                f"--api-key --{KEY}",
                f"--api-key{KEY}",
                f"--api-key:{KEY}",
                f"'--api-key {KEY}'",
                f"--api-key first {KEY}",
                KEY,
                f"""--model-loader-extra-config '{{{{"secret": "{KEY}"}}}}'""",
            )
        ),
        f"check HF_TOKEN={KEY} {{target}} {{head}}",
        f"check 'HF_TOKEN={KEY} {EAGLE3} --admin-api-key \"{KEY}'",
        f"check {{target}} s3://user:{KEY}@bucket/head --json",
        f"check {{target}} https://user:x@host/head?signature={KEY} --json",
        f"--api-key {KEY} check",
        f"convert {{target}} {{head}} --out x --api-kye {KEY}",
        f"train {{target}} --prompts x --out x --api-key={KEY}",
        f"train {{target}} {KEY} --prompts x --out x",
        f"bench {{target}} {{head}} --api={KEY}",
        f"bench --url http://user:{KEY}@host:1",
    ],
)
def test_no_key_is_printed(run, line):
    _, out, err = run(line)
    assert out + err and KEY not in out + err


@pytest.mark.parametrize(
    "text", ["api-key: {}", "api-key: *{}", "api-key: '{}", "api-key:{}", "api-key: !{} x"]
)
def test_no_key_in_a_file_is_printed(run, tmp_path, text):
    (tmp_path / "launch.yaml").write_text(text.format(KEY))
    _, out, err = run(f"check {{target}} {{head}} --config {tmp_path}/launch.yaml")
    assert err and KEY not in out + err


def test_only_keys_are_taken_out_of_reported_flags():
    words = "--tp 2 --admin-api {0} --max-total-tokens=2 --hf-token={0} --tokenizer-path s3://{0}@b"
    assert redacted(words.format(KEY).split()) == words.format("***").split()
