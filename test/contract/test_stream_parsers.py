"""Every parser of SGLang's streams the events of a plain server, wherever the steps end."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import parser_scripts
from support.parser_scripts import ANSWER, CITY, LEAD, THOUGHT

pytestmark = pytest.mark.both_versions_when_slow

UNSCRIPTED = {"ergo"}  # it reads control tokens that only Ergo's own tokenizer has


@pytest.fixture(
    scope="module",
    params=[("2", "60"), pytest.param(("4", "400"), marks=pytest.mark.slow)],
    ids=["short-steps", "long-steps"],
)
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    path = [os.environ.get("PYTHONPATH", "."), str(Path(parser_scripts.__file__).parents[1])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path), "SGLANG_PLUGINS": "sgl_eagle3"}
    command = [sys.executable, "-m", "support.parser_sweep", folder, *request.param]
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads((folder / "results.json").read_text())


def differences(outcomes):
    return "\n".join(
        f"{name}: {each['difference']}" for name, each in outcomes.items() if each["difference"]
    )


def test_tool_calls(results):
    assert not differences(results["tools"])
    assert set(results["unscripted"]) <= UNSCRIPTED
    # Each script is one that its parser understands.
    assert [name for name, each in results["tools"].items() if CITY not in each["calls"]] == []
    for name in ("qwen chat", "qwen responses", "llama3 chat", "llama3 responses"):
        whole = {"text": LEAD, "calls": f'weather{{"city": "{CITY}"}}now{{}}'}
        assert whole.items() <= results["tools"][name].items()


def test_reasoning(results):
    assert not differences(results["reasoning"])
    unsplit = {
        name.split()[0]
        for name, each in results["reasoning"].items()
        if (each["reasoning"], each["text"]) != (THOUGHT, ANSWER)
    }
    assert unsplit == {"minimax-append-think"}  # which is meant to leave it in the text


def test_stops_intervals_increments_choices_log_probabilities_and_backlogs(results):
    assert not results["mixed"], "\n".join(results["mixed"][:5])


def test_uncut_steps_lose_text(results):
    assert results["uncut"] == "Let"


def test_a_client_that_leaves_ends_its_request(results):
    assert results["aborts"] == ["AbortReq"]
