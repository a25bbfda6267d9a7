"""What the first release stored opens whole, is found under the same name, and resumes.

version_1/ has a file of each kind. version_1_runs/ has two of its runs, interrupted half-way.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from sgl_eagle3.cli.main import main
from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from sgl_eagle3.train.storage import read_checkpoint, read_manifest, read_shard
from sgl_eagle3.train.workspace import digest
from support import tiny

STORED = Path(__file__).parent / "version_1"


def test_features_and_held_out_answers():
    [kept], [held_out] = (read_shard(path) for path in sorted(STORED.glob("*.safetensors")))
    assert (kept.prompt, kept.answer.tolist()) == ([5], [6, 7])
    assert kept.states.tolist() == [[0.5, 1], [2, 4]]
    assert held_out.tokens.equal(kept.tokens) and held_out.states is None
    assert read_manifest(STORED / "answers-0.json") == 1


def test_a_training_checkpoint():
    saved = read_checkpoint(STORED / "fit-0.pt")
    assert (saved["update"], saved["taken"], saved["done"]) == (3, 12, 0.25)
    assert saved["states"][0]["weight"].equal(torch.ones(2))


def test_a_plan_still_names_the_same_checkpoint():
    assert digest(tiny.PLAN) == "0aa251817a09"


@pytest.fixture
def resume(tmp_path, capsys):
    runs = shutil.copytree(STORED.with_name("version_1_runs"), tmp_path / "runs")

    def run(out, *options):
        files = [runs / "target", "--prompts", runs / "prompts.jsonl", "--out", runs / out]
        assert main(["train", *map(str, files), "--max-new-tokens=6", *options]) == 0
        return capsys.readouterr().out, sorted((runs / out).glob("work/*/*"))

    run.folder = runs
    return run


@pytest.mark.parametrize("words", [("plain",), ("timed", "--minutes=10", "--keep-answers")])
def test_an_interrupted_run_resumes_with_the_same_command(resume, words, monkeypatch):
    monkeypatch.setattr(TransformersTeacher, "__init__", lambda *_: pytest.fail("it answers again"))
    stored = sorted((resume.folder / words[0]).glob("work/*/*"))
    said, files = resume(*words)
    assert files == stored and "resuming with --max-prompt-tokens 512" in said
    assert re.findall(r"(\d+)%  loss", said) == ["64", "71", "86", "93", "100"]
    assert read_checkpoint(next(f for f in files if f.suffix == ".pt"))["update"] == 14


def test_a_run_that_was_given_its_prompt_limit_resumes_too(resume):
    stored = sorted((resume.folder / "plain").glob("work/*/*"))
    said, files = resume("plain", "--max-prompt-tokens=512")
    assert files == stored and re.findall(r"(\d+)%  loss", said)[0] == "64"


def test_a_new_run_takes_long_prompts(resume):
    with (resume.folder / "prompts.jsonl").open("a") as prompts:
        print(json.dumps({"messages": [{"role": "user", "content": "x" * 600}]}), file=prompts)
    said, files = resume("new", "--epochs=1")
    shard = read_shard(next(file for file in files if file.name.startswith("features")))
    assert "skipped" not in said and max(sample.prompt_length for sample in shard) == 607
