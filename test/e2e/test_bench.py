"""`bench` and the demo's stream against real SGLang servers."""

import contextlib
import io
import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console
from safetensors.numpy import load_file, save_file

from sgl_eagle3.bench import comparison, contenders, search
from sgl_eagle3.bench.contenders import Lineup, started
from sgl_eagle3.cli.demo import show_answer
from sgl_eagle3.cli.main import main
from sgl_eagle3.servers import fork_server
from sgl_eagle3.servers.client import Client
from sgl_eagle3.servers.server import kill_group, wait_until_ready
from support.echo_models import ECHOED, write_echo_head, write_echo_target
from support.operating import until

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


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return tmp_path_factory.mktemp("recording")


@pytest.fixture(scope="module")
def pair(launch, target, head, recording):
    flags = [*CHAIN, "--cuda-graph-bs-decode=1", f"--eagle3-record={recording}"]
    lineup = Lineup.of(target, head, flags)
    with started([lineup.plain, lineup.ours], launch.fork) as servers:
        wait_until_ready(*servers)
        yield servers


@pytest.fixture
def launches(launch, monkeypatch):
    """The processes that `bench` starts. Asserts that no more are up than `room` allows."""
    processes = []

    def with_room(room):
        def spawn(*given):
            assert sum(each.poll() is None for each in processes) < room
            processes.append(launch.fork(*given))
            return processes[-1]

        monkeypatch.setattr(contenders, "room_for_servers", lambda target: room)
        monkeypatch.setattr(fork_server, "quickest_spawn", lambda: contextlib.nullcontext(spawn))
        return processes

    return with_room


def bench_running(servers, *options):
    return main(["bench", *options, "--url", *(server.url for server in servers)])


@pytest.mark.slow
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
    flags = ["--speculative-num-steps", str(fastest["steps"])]
    assert report["best_flags"][:2] == (flags if fastest["speedup"] > 1 else [])


@pytest.mark.parametrize("interval", [1, 8])
def test_streamed_answer_marks_the_drafts(pair, monkeypatch, interval):
    # A busy machine merges steps on the way, as a longer interval always does.
    lengths, stream = [0], pair[1].stream

    def recorded(prompt, max_new_tokens):
        for update in stream(prompt, max_new_tokens, interval):
            lengths.append(len(update.token_ids))
            yield update

    monkeypatch.setattr(pair[1], "stream", recorded)
    console = Console(file=io.StringIO(), color_system=None)
    show_answer(pair[1], "Hi", 13, console)
    *_, answer, summary = console.file.getvalue().split("\n\n")
    merged = len({1, 5, 9, 13} - set(lengths))
    assert set(lengths) <= {0, 1, 5, 9, 13} and (merged or interval == 1)
    drafts = [after - before - 1 for before, after in itertools.pairwise(lengths)]
    assert answer == "".join(f"«{ECHOED * n}»{ECHOED}" if n else ECHOED for n in drafts)
    caveat = f"Up to {merged} marked tokens are the target's: steps arrived merged.\n"
    assert summary == "13 tokens in 4 passes of the target.\n" + (caveat if merged else "")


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


def test_sampling_reaches_the_servers(pair, capsys):
    def ours(*options):
        short = ["--limit=1", "--max-new-tokens=9", "--temperature=1000", "--json"]
        assert bench_running(pair, *short, *options) == 0
        return json.loads(capsys.readouterr().out)["results"][1]

    # At this temperature any token may come, and the head's guess is seldom the one.
    free = ours()
    assert (free["accept_length"] or 1) < 2 and free["equal_outputs"] is None
    assert ours("--top-k=1")["accept_length"] == ours("--top-p=0.001")["accept_length"] == 4


@pytest.mark.slow
def test_sampled_answers_have_one_length_on_all_servers(pair, capsys):
    # One token in 257 ends an answer, so about half of these end early.
    options = ["--limit=16", "--concurrency=16", "--max-new-tokens=200", "--temperature=1000"]
    assert bench_running(pair, *options, "--json") == 0
    plain, ours = json.loads(capsys.readouterr().out)["results"]
    assert plain["tokens"] == ours["tokens"] < 16 * 200


@pytest.fixture
def replay(pair, tmp_path, monkeypatch, capsys):
    """The report, and the text of each answer that was measured on our server."""
    take_turns, answers = comparison.take_turns, []

    def watched(*given):
        turns = take_turns(*given)
        answers.extend(each.token_ids for turn in [*turns.values()][-1] for each in turn.answers)
        return turns

    def replay(source, *options):
        if isinstance(source, list):
            (tmp_path / "log.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in source))
            source = tmp_path / "log.jsonl"
        assert bench_running(pair, f"--prompts={source}", "--json", *options) == 0
        return json.loads(capsys.readouterr().out), pair[0].detokenize(answers)

    monkeypatch.setattr(comparison, "take_turns", watched)
    return replay


@pytest.mark.both_versions
def test_a_log_is_replayed_with_its_schemas_stops_and_sampling(replay):
    hi, greedy = [{"role": "user", "content": "Hi"}], {"temperature": 0, "max_tokens": 8}
    later = [*hi, {"role": "assistant", "content": "Yes?"}, *hi]
    schema = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"const": 42}}}
    report, answers = replay(
        [
            {"messages": later, **greedy},
            {"messages": hi, "response_format": schema, **greedy},
            {"model": "m", "prompt": "ab", "stop": "bbb", **greedy},
            {"text": "c", "sampling_params": {"ebnf": 'root ::= "yes"', "temperature": 0}},
            {"messages": hi, "regex": "[xy]{4}", "temperature": 1000},
            {"messages": hi, "tools": [{"name": "f"}], "tool_choice": "required", **greedy},
            {"messages": hi, "top_p": 7},
        ],
        "--concurrency=2",
    )
    [sampled] = [text for text in answers if re.fullmatch("[xy]{4}", text)]
    [call] = [text for text in answers if text.startswith("[")]
    assert sorted(answers) == sorted([*[ECHOED * 8] * 2, "42", "bbb", "yes", sampled, call])
    plain, ours = report["results"]
    assert (ours["outputs"], ours["sampled_outputs"], ours["equal_outputs"]) == (7, 1, 6)
    assert plain["tokens"] == ours["tokens"] and ours["accept_length"] > 1.5
    assert report["replayed"] == 7 and ["top_p" in why for why in report["rejected"]] == [True]


def test_a_servers_recording_is_replayed_and_another_targets_is_refused(
    pair, replay, recording, tmp_path, capsys
):
    pair[1].complete([prompt := pair[1].tokenize_text("recorded z")], 7)

    def recorded():
        lines = b"".join(path.read_bytes() for path in recording.glob("*.jsonl")).splitlines()
        found = [line for line in lines if str(prompt).replace(" ", "").encode() in line]
        return found and b"\n".join([lines[0], *found])

    (path := tmp_path / "traffic.jsonl").write_bytes(until(recorded))
    report, answers = replay(path)
    assert answers == ["z" * 7] and report["recorded"]
    path.write_bytes(path.read_bytes().replace(b"8x64", b"9x64"))
    assert bench_running(pair, f"--prompts={path}") == 1
    assert "recorded from another target" in capsys.readouterr().err


def test_each_prompt_gets_a_passage_of_its_own(pair, monkeypatch, capsys):
    sent, answer = set(), Client.answer

    def recorded(client, prompt, *more):
        sent.add(tuple(prompt))
        return answer(client, prompt, *more)

    monkeypatch.setattr(Client, "answer", recorded)
    options = ["--limit=2", "--max-new-tokens=5", "--context-tokens=200", "--repeats=3"]
    assert bench_running(pair, *options) == 0
    first, second = sorted(pair[0].detokenize(list(sent)), key=len)
    assert first.endswith(f"over the course of a year.{ECHOED}") and first[:20] != second[:20]
    assert first.encode().index(b"I have read it.") == 200  # a token is a byte here
    decoding = capsys.readouterr().out.partition("Decoding alone")[2]
    assert re.search(r" 1 +[\d.]+ \([\d.]+-[\d.]+\) +[\d.]+x \(", decoding)


def test_a_context_that_cannot_be_served_is_explained(pair, target, head, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("A few words.")
    # The target's context length is 512.
    for status, expected in [
        (lambda: main(["bench", target, head, "--context-tokens=400"]), "context length of 512"),
        (lambda: bench_running(pair, "--context-tokens=300"), "server has room for 506"),
        (
            lambda: bench_running(
                pair, "--context-tokens=99", f"--context-file={tmp_path}/short.txt"
            ),
            "has 12 tokens, and 122 are needed",
        ),
        (
            lambda: bench_running(pair, "--context-tokens=99", f"--context-file={tmp_path}/none"),
            "cannot read the context",
        ),
    ]:
        assert status() == 1
        out, err = capsys.readouterr()
        assert out == "" and expected in err and "Starting" not in err


@pytest.mark.slow
@pytest.mark.parametrize(("room", "expected_launches"), [(1, 5), (4, 7)])
def test_stock_gets_the_winner_of_each_trial(
    target, head, launches, monkeypatch, capsys, room, expected_launches
):
    processes, take_turns = launches(room), search.take_turns
    winners = {1: "adaptive", 2: "1/1/2"}

    def rigged(engines, load, description):
        """Real answers, with times that no noise can reorder. One shape's server dies."""
        for engine in engines:
            if engine.name == "2/1/3":
                kill_group(engine._server.process.pid)
        return {
            name: [replace(t, seconds=1 if name == winners[load.concurrency] else 9) for t in turns]
            for name, turns in take_turns(engines, load, description).items()
        }

    monkeypatch.setattr(search, "take_turns", rigged)
    options = ["--limit=2", "--max-new-tokens=13", "--concurrency=1,2", "--cuda-graph-bs-decode=1"]
    shapes = "--stock-shapes=1/1/2,2/1/3,adaptive"
    assert main(["bench", target, head, *options, *CHAIN, shapes, "--json"]) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert [(each["server"], each["shape"]) for each in report["results"]] == [
        row
        for winner in winners.values()
        for row in [("plain", None), ("stock EAGLE3", winner), ("sgl-eagle3", "3/1/4")]
    ]
    adaptive, shortest = report["results"][1::3]
    assert adaptive["accept_length"] > 2 == shortest["accept_length"]
    assert adaptive["outputs"] == shortest["outputs"] == 2  # none from the trial
    assert len(report["stock_trial"]) == 4 and list(report["stock_not_served"]) == ["2/1/3"]
    assert report["side_by_side"] == (room > 1)
    assert len(processes) == expected_launches
    assert err.startswith(f"This takes up to {expected_launches} launches")


@pytest.mark.slow
@pytest.mark.parametrize("room", [1, 4])
def test_a_head_that_stock_cannot_load_costs_two_launches(target, tmp_path, launches, capsys, room):
    processes, head = launches(room), write_echo_head(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"target_hidden_size": 96}))
    options = ["--limit=1", "--max-new-tokens=5", "--cuda-graph-bs-decode=1"]
    assert main(["bench", target, head, *options]) == 0
    out = capsys.readouterr().out
    assert "stock EAGLE3 server did not start" in out and "by position, sgl-eagle3" in out
    assert len(processes) == 4


@pytest.mark.slow
def test_two_heads(target, head, tmp_path, capsys):
    other = write_echo_head(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = np.roll(tensors["lm_head.weight"], 1, axis=0)  # always wrong
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    options = ["--limit=4", "--max-new-tokens=13", "--cuda-graph-bs-decode=1", *CHAIN]
    assert main(["bench", target, head, "--against", other, *options]) == 0
    out = capsys.readouterr().out
    assert "accept length 4.00 against 1.00: +3.00 (95%: +3.00 to +3.00)\n" in out
    assert re.search(r"tokens/s [\d.]+ against [\d.]+: \S+ \(95%: \S+ to \S+\)", out)
    assert "stock" not in out
