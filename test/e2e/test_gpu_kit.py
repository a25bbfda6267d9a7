"""benchmark/gpu.py: its bookkeeping, its judgements, and a rehearsal of every stage on the CPU."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import eagle, tiny

BENCHMARK = Path(__file__).parents[2] / "benchmark"
sys.path.append(str(BENCHMARK))

from gpu_kit import judge, summary  # noqa: E402
from gpu_kit.ledger import Ledger, Stage  # noqa: E402
from gpu_kit.speed import GOVERNED  # noqa: E402

STAGES = (
    *("exact", "speed-light-1", "launches", "faults", "exact-other-sglang", "kernels", "costs"),
    *("speed-heavy-1", "swap", "learn", "train", "published"),
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a stage as a new process would, and returns its cases' results."""
    monkeypatch.setattr("machine.RESULTS", tmp_path)

    def run(stage, seconds=30, retry=False, inputs=None):
        Ledger("gpu", inputs or {}).run(stage, seconds, retry)
        return list(Ledger("gpu", {}).results(stage).values())

    return run


def test_a_failed_case_is_recorded_and_runs_again_only_on_request(run):
    divisors = [1, 1, 0]
    stage = Stage.of("s", "", {"a": lambda: {"n": 1 / divisors.pop()}, "b": dict})
    assert run(stage) == run(stage) == ["failed", "passed"]
    assert run(stage, retry=True) == run(stage, retry=True) == ["passed", "passed"]
    assert divisors == [1]


def test_a_stage_ends_at_its_limit_and_gets_past_a_case_that_hangs(run):
    ended = []

    def work(left):
        try:
            yield from ((lambda: time.sleep(20) or {}) if case == "b" else dict for case in left)
        finally:
            ended.append(left)

    stage = Stage("s", "", ["a", "b", "c"], work)
    assert run(stage, 1) == ["passed", "cut off", None]
    assert run(stage, 1) == ["passed", "failed", None]
    assert run(stage) == ["passed", "failed", "passed"]
    assert ended == [["a", "b", "c"], ["b", "c"], ["c"]]


def test_a_fault_in_what_cases_share_fails_those_that_are_left(run):
    def work(_left):
        yield dict
        raise RuntimeError("the plain server died")

    assert run(Stage("s", "", ["a", "b", "c"], work)) == ["passed", "failed", "failed"]


def test_figures_of_different_models_are_not_mixed(run):
    stage = Stage.of("s", "", {"a": dict})
    run(stage, inputs={"target": "8b"})
    with pytest.raises(SystemExit, match="begun with .*8b"):
        run(stage, inputs={"target": "70b"})


@pytest.mark.parametrize(
    ("cell", "ours", "stock", "peers", "verdict"),
    [
        ("chat, 1", 2.3, 2.0, ["stock"], "met"),
        ("quoting, 1", 2.3, 2.0, ["stock"], "missed"),
        ("chat, 256", 0.99, 0.7, ["stock"], "met"),
        ("chat, 256", 0.9, 0.7, ["stock"], "missed"),
        ("chat, 256", 0.99, 0.7, ["stock", "not yet measured"], "met so far"),
    ],
)
def test_ours_is_held_to_the_better_of_plain_and_stock(cell, ours, stock, peers, verdict):
    def stage(name, speedup):
        return {cell: {"servers": {name: {"over_plain": {"median": speedup, "rounds": [speedup]}}}}}

    outcomes = {"speed-1": stage(GOVERNED, ours), "speed-2": stage("stock", stock)}
    judged = summary.targets(outcomes, peers)[cell][GOVERNED]
    assert (judged["over_best_peer"], judged["verdict"]) == (ours / max(1, stock), verdict)


@pytest.mark.slow
def test_one_wrong_token_is_no_tie(launch, target):
    prompts = tiny.prompts(9)
    with launch(*eagle.flags(target)) as server:
        right = server.complete(prompts, 12)[0].token_ids
        assert judge.widest_gap(server, prompts, [right]) <= judge.TIE
        for at in (0, 11):
            wrong = [*right[:at], right[at] ^ 1]
            assert judge.widest_gap(server, prompts, [wrong]) > 0.5


@pytest.mark.slow
def test_sinks_that_are_counted_twice_show(launch, tmp_path):
    right, twice = (tiny.Target(tmp_path / name, "gpt_oss") for name in ("right", "twice"))
    for layer in twice.model.model.layers[1::2]:  # those without a window
        layer.self_attn.sinks += 0.693
    twice.model.save_pretrained(twice.folder)
    with launch(*eagle.flags(twice)) as server, launch(*eagle.flags(right)) as plain:
        facts = judge.against_transformers(server, plain, str(right.folder))
    assert facts["sinks_counted"] == pytest.approx(2, abs=0.01)
    assert facts["problems"] == ["the sinks are counted twice", "the log-probabilities are off"]


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    """One run for all stages, since each process first imports SGLang."""
    folder = tmp_path_factory.mktemp("results")
    env = os.environ | {"BENCHMARK_RESULTS": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, BENCHMARK / "gpu.py", "--rehearse"], env=env)
    return json.loads((folder / "gpu-rehearsal.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_passes_its_rehearsal(rehearsal, stage):
    assert tuple(rehearsal["stages"]) == STAGES
    cases = rehearsal["stages"][stage]
    assert {facts["result"] for facts in cases.values()} == {"passed"}, cases


@pytest.mark.slow
def test_the_rehearsal_meets_real_faults_and_gives_figures(rehearsal):
    stages = rehearsal["stages"]
    causes = {"shape": "cannot be multiplied", "sync": "on the host", "memory": "allocate"}
    for case, facts in stages["faults"].items():
        kind, phase = case.split(" in ")
        assert f"{phase} capture: " in facts["findings"]["capture-failed"]
        assert causes[kind] in facts["findings"]["capture-failed"]
    [older, newer] = (next(iter(stages[name].values())) for name in ("exact", "exact-other-sglang"))
    assert older["sglang"] != newer["sglang"]
    assert older["long_prompt"]["tokens"] > older["long_prompt"]["window"]
    servers = stages["speed-light-1"]["chat, 1"]["servers"]
    assert len(servers["plain"]["tokens_per_second"]["rounds"]) == 5
    assert servers["stock, adaptive"]["launch"]["speculative_adaptive"]
    assert servers["stock, default"]["gears_so_far"] is None  # our plugin is off there
    assert [row["peers_missing"] for row in rehearsal["targets"].values()] == [[]] * 6
    assert stages["costs"]["plain"]["step"]["ms"] > 0
    assert stages["kernels"]["loss_memory"]["peaks"][-1]["gib"] > 0
    assert stages["kernels"]["step_memory"]["peaks"][-1]["mib"] > 0
    assert stages["train"]["train"]["learned_per_second"] > 0
