"""A launch as people have it: a whole line, a YAML file, abbreviations and names of GPUs."""

import os
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_eagle3.check import Launch
from sgl_eagle3.cli.check import split_arguments
from sgl_eagle3.launch.command_line import read_command_line
from sgl_eagle3.launch.flags import _TYPES, parse_launch_flags, read_flags
from sgl_eagle3.launch.gpu_names import architecture_of
from sgl_eagle3.launch.options import FlagError
from sgl_eagle3.launch.shell import find_launch, unknowns

FLAGS = ["--model-path", "org/model", "--tp", "2"]
AS_WORDS = [
    "python -m sglang.launch_server --model-path org/model --tp 2",
    "A=1 B=x/y nohup /opt/venv/bin/python3.12 -u -m sglang.launch_server --model-path org/model "
    "--tp 2",
    ".venv/bin/sglang serve org/model --tp 2",
    "uv run sglang serve --model-type llm org/model --dry-run --tp 2",
    "docker run --gpus all -v /a:/b org/image python3 -m sglang.launch_server --model-path "
    "org/model --tp 2",
    "docker run org/image bash -c 'pip install x && sglang serve org/model --tp 2'",
    "A=1 --model-path org/model --tp 2",
    "--model-path org/model --tp 2",
]
AS_TEXT = [
    'NONE=; MORE="--tp 2"; sglang serve org/model $NONE $MORE',
    "A=1 \\\npython \\\n  -m sglang.launch_server \\\n --model-path 'org/model' \\\n --tp 2 \\",
    "$ sglang serve org/model --tp 2 > log 2>&1 &\nPID=$!",
    "pkill -f sglang.launch_server\n. venv/bin/activate\n"
    "sglang serve org/model --tp 2 </dev/null >x",
    "sglang serve org/model --tp 2 &\n"
    "until curl -s host; do sleep $((N += 1)); done\ncat <<E\nit's\nE",
    "sglang serve org/model &>log --tp 2 2>&1 | tee log",
    "#!/bin/sh\n# it's sglang serve\nexport M=org/model\ncd /x; exec sglang serve $M --tp ${N:-2}",
    "sglang serve org/model\n  # two ranks\n  --tp 2  # or more\n",
    "sglang serve org/model \\\n `# two ranks` \\\n --tp 2",
]


@pytest.mark.parametrize("words", [*map(shlex.split, AS_WORDS), *([t] for t in AS_WORDS + AS_TEXT)])
def test_every_form_of_a_line_gives_the_same_flags(words):
    line = read_command_line(words)
    assert (line.models, line.flags) == ([], FLAGS)


def test_values_keep_their_spaces_and_symbols():
    values = ['{"a": "b; c # d"}', "a#b"]
    text = f"sglang serve --x '{values[0]}' {' '.join(values[1:])} --tp 2"
    assert read_command_line([text]).flags == ["--x", *values, "--tp", "2"]
    assert read_command_line(['--x={"a": 1}']).flags == ['--x={"a": 1}']


def test_local_copies_may_stand_before_a_line(tmp_path):
    line = read_command_line([str(tmp_path), "org/head", "sglang serve org/model --tp 2"])
    assert (line.models, line.flags) == ([str(tmp_path), "org/head"], FLAGS)


def test_the_gpus_of_a_container_are_not_ours():
    launch = shlex.split("docker run --gpus all -h host image sglang serve m")
    own = ["--gpus", "H100", "--json"]
    assert split_arguments([*own[:2], *launch, own[2]]) == (own, launch)


@pytest.mark.parametrize(
    "text",
    [
        "sglang serve 'a",
        "python -m sgl_jax.launch_server --tp 2",
        "sglang serve a &\nsglang serve b",
    ],
)
def test_text_that_is_not_one_launch_is_refused(text):
    with pytest.raises(FlagError):
        read_command_line([text])


STATEMENTS = [
    *("A=1", "A='x  y'", "export A", "export A=2 B=$A", "unset A", 'B="$A z"', "B+=' 3'", "A="),
    *("A=4 B=$A", "A=5 true", "true && A=6", "false && A=7", "true || export B=8", "A=9 | true"),
    *("unset -v B", "export B=$(echo 1)", "# A=0 \\", "echo 'A=0; x' >/dev/null", "A=1 &"),
    *("false && unset A", "false && export A", "export A=1 && true &"),
    *("if true; then A=3; fi", ": ${A:=3}", "set -a", "A=(1 2)", "export -n A", "B={1,2}*"),
]
PIECES = [
    *(" ", " ", "a", "$A", "${B}", '"$A"', '"$B/$A.x"', "'$A'", "\\$A", "${A:-d e}", "${B-$A}"),
    *(
        '"${A:-"d"}"',
        '${A:-"d e"}',
        '""',
        "\\\n",
        '"\\a\\"\\\n"',
        "#",
        "{a,b}",
        "${A:+x}",
        "$1",
        "=",
    ),
    *(" 2>&1 ", '"$(echo ")")"', "$'a'", '"a\\ "', "\\ ", " `# c` ", "${A%y}", "$"),
]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.lists(st.sampled_from(STATEMENTS), max_size=4),
    st.sampled_from(["\n", "\n", " && "]),
    st.sampled_from(["", "A=p ", "B=p A=$B "]),
    st.lists(st.sampled_from(PIECES), max_size=4),
)
def test_whatever_is_read_is_what_bash_does(statements, joint, prefix, pieces):
    launch = f"{prefix}sglang serve {''.join(pieces)}"
    script = "\n".join(["B=b", *statements[:-2], joint.join([*statements[-2:], launch])]) + "\n"
    try:
        words, environment = find_launch(script, {})
    except FlagError:
        return
    stand_in = """sglang() { bash -c 'printf "%s\\0" "${A-unset}" "${B-unset}" "$@"' - "$@"; }\n"""
    done = subprocess.run(["bash", "-c", stand_in + script], capture_output=True, text=True, env={})
    read = [environment.get("A", "unset"), environment.get("B", "unset"), *words[1:]]
    if real := done.stdout.split("\0")[:-1]:  # else the script never came to its launch
        assert all(a == b or unknowns([a]) for a, b in zip(read[:2], real, strict=False))
        assert read[2:] == real[2:] or unknowns(words)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("A=1\n{}", None),
        ("A=1\nexport A\n{}", "1"),
        ("export A=1\nunset A\n{}", None),
        ("cd /x && export A=1 && {}", "1"),
        ("A=1 true; {}", None),
        ("env A=1 {}", "1"),
        ("export A=1; docker run image {}", None),
        ("export A=1; docker run -e A image {}", "1"),
        ("sudo docker run --env=A=2 image bash -c 'A=$A$A; {}'", "22"),
        ("A=1; bash -c 'A=2; {}'", None),
    ],
)
def test_the_server_sees_only_what_is_passed_to_it(text, value):
    line = read_command_line([text.format("sglang serve org/model")])
    assert line.environment.get("A") == value


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab'\"#$<>;&|` -=2", min_size=1), min_size=1))
def test_quoted_words_come_back(words):
    assert find_launch(shlex.join(["x", *words]), {}) == (["x", *words], {})


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*" \n\\'\"`#<>=-", "sglang serve", "--tp", "--config", "2"])))
def test_any_text_is_read_or_refused(parts):
    try:
        line = read_command_line(["".join(parts)])
        reading = read_flags([word for word in line.flags if not unknowns([word])])
    except FlagError as error:
        assert error.remedy
    else:
        assert reading.launch().tp_size >= 1


@pytest.mark.parametrize(
    ("text", "count"), [("25.6k", 25600), ("32Ki", 32768), ("1M", 10**6), ("32_768", 32768)]
)
def test_counts(text, count):
    assert parse_launch_flags(["--context-l", text]).context_length == count


@pytest.mark.parametrize("text", ["1.5", "1.5Ki", "32K", "-1", "0.0001k", "9" * 5000])
def test_what_is_no_count(text):
    with pytest.raises(FlagError, match="--context-length"):
        parse_launch_flags(["--context-length", text])


def test_the_choice_none_turns_nothing_on():
    assert parse_launch_flags(["--elastic-ep-backend", "none"]) == Launch()


def test_the_line_wins_over_its_file(tmp_path):
    file = tmp_path / "launch.yml"
    file.write_bytes(
        b"\xef\xbb\xbftensor-parallel-size: 8\r\npage-size: 64\r\nspeculative-adaptive: true\r\n"
        b"enable-multi-layer-eagle: false\r\njson-model-override-args: {a: 1}\r\n"
    )
    assert parse_launch_flags(["--page-size", "1", "--config", str(file)]) == Launch(
        tp_size=8, page_size=1, speculative_adaptive=True, json_model_override_args='{"a": 1}'
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yaml", None, "No such file"),
        ("a.json", b"{}", ".yaml or .yml"),
        ("a.yaml", b"tp: 2\n\tport: 1", "line 2, column 1"),
        ("a.yaml", b"tp: !!python/name:os.getcwd", "not valid YAML"),
        ("a.yaml", b"revision: 2025-13-01", "not valid YAML"),
        ("a.yaml", b"- tp", "no mapping"),
        ("a.yaml", "tp: 2".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_file_that_sglang_cannot_read(tmp_path, name, content, cause):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(FlagError, match=cause):
        read_flags(["--config", os.fspath(tmp_path / name)])


@pytest.mark.parametrize(
    ("flags", "code", "advice"),
    [
        ("--speculative-num-step 3", None, None),
        ("--enable-dp-attention --eagle3-on-fault error", None, None),
        ("--max-host-loras 2 --attention-backend mlu", None, None),  # all of 1.0.1
        ("--speculative-num-setps 3", "unknown-flag", "--speculative-num-steps?"),
        ("--tp_size 2", "unknown-flag", "--tp-size?"),
        ("-tp 2", "unknown-flag", "--tp-size?"),
        ("--strcit", "unknown-flag", "--strict?"),
        ("--eagle3-lookpu on", "unknown-flag", "--eagle3-lookup?"),
        ("--cuda-graph-max-bs 2", "unknown-flag", "--cuda-graph-max-bs-decode"),
        ("--enable-dp-attention --max-host-loras 2", "unknown-flag", "SGLang 1.0.1"),
        ("--attention-backend flash_infer", "unknown-value", "flashinfer?"),
        ("--moe-runner-backend tirton", "unknown-value", "triton?"),
        ("--speculative-algo eagle-3", "unknown-value", "EAGLE3?"),
        ("--config=a.yaml", "flag-usage", "--config FILE.yaml"),
        ("--trust-remote-code true", "flag-usage", ""),
        ("--port", "flag-usage", ""),
    ],
)
def test_what_sglang_would_refuse_is_named(flags, code, advice):
    findings = read_flags(flags.split()).findings
    assert [(each.code, each.level) for each in findings] == ([(code, "warning")] if code else [])
    assert all(advice in each.remedy for each in findings)


def test_a_flag_that_sglang_takes_from_no_file_is_named_and_still_judged(tmp_path):
    (tmp_path / "a.yaml").write_text("enable-dp-attention: true")
    reading = read_flags(["--config", f"{tmp_path}/a.yaml"])
    assert [each.remedy for each in reading.findings] == ["move it to the command line"]
    assert reading.launch().enable_dp_attention


def test_a_removed_flag_names_its_successor():
    (finding,) = read_flags(["--enable-dp-attention"], ["1.0.1"]).findings
    assert finding.remedy == "use --attn-dp-size"


@pytest.mark.parametrize(
    ("names", "architecture"),
    [
        ("9.0,h100,8xH100,8 x H200,H20x8,H100:8,NVIDIA H100 80GB HBM3,H100NVL,sm_90a,8x9.0", "9.0"),
        ("NVIDIA A100-SXM4-80GB,a800", "8.0"),
        ("A10G,RTX A6000,RTX 3090 Ti", "8.6"),
        ("L40S,rtx4090,NVIDIA RTX 6000 Ada Generation", "8.9"),
        ("4xB200,GB200 NVL72,sm100", "10.0"),
        ("RTX PRO 6000 Blackwell,GeForce RTX 5090", "12.0"),
        ("8xMI300X,AMD Instinct MI325X,mi300x8,MI300Xx8,GFX942,8xgfx942", "gfx942"),
        ("gfx1100", "gfx1100"),
    ],
)
def test_names_of_gpus(names, architecture):
    assert {architecture_of(name) for name in names.split(",")} == {architecture}


@pytest.mark.parametrize(
    ("kind", "words", "value"),
    [
        (float | None, ["--mem-fraction-static", "0.8"], 0.8),
        (list[int] | None, ["--cuda-graph-bs-decode", "1", "2", "4"], [1, 2, 4]),
    ],
)
def test_a_new_field_of_launch_gets_its_flags_value_in_its_type(monkeypatch, kind, words, value):
    name = words[0].removeprefix("--").replace("-", "_")
    monkeypatch.setitem(_TYPES, name, kind)
    assert read_flags(words).values == {name: value}
