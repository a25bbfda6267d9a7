"""What any release has stored opens whole, and resumes.

version_1/ has a file of each kind. version_1_runs/ has runs from before there was a run.json,
interrupted half-way: `plain` and `timed` with the first defaults, and `by_turn` with later ones.
"""

import json
import re
import shutil
import stat
from pathlib import Path

import pytest
import torch

from sgl_eagle3.cli.main import main, parse_arguments
from sgl_eagle3.cli.train import settings_from
from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from sgl_eagle3.train.storage import read_checkpoint, read_manifest, read_run, read_shard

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


def test_the_settings_of_a_run():
    asked = settings_from(parse_arguments(["train", "model", "--prompts", "p", "--out", "head"]))
    began = read_run(STORED, asked)
    assert (began.max_prompt_tokens, began.fewest_held_out) == (512, 1)
    assert (began.skips_repeats, began.holds_out_chats) == (False, False)
    assert (began.share_within_window, began.epochs) == (1, asked.epochs)


@pytest.fixture
def resume(tmp_path, capsys):
    runs = shutil.copytree(STORED.with_name("version_1_runs"), tmp_path / "runs")

    def run(out, *options):
        files = [runs / "target", "--prompts", runs / "prompts.jsonl", "--out", runs / out]
        assert main(["train", *map(str, files), "--max-new-tokens=6", *options]) == 0
        return capsys.readouterr().out, sorted((runs / out).glob("work/*/*"))

    run.folder = runs
    return run


@pytest.mark.parametrize(
    ("words", "resumed_at"),
    [
        (("plain",), "64"),
        (("plain", "--max-prompt-tokens=512"), "64"),
        (("timed", "--minutes=10", "--keep-answers"), "64"),
        (("by_turn", "--prompts=chats.jsonl", "--keep-answers", "--window=8"), "60"),
    ],
)
def test_an_interrupted_run_resumes_with_the_same_command(resume, words, resumed_at, monkeypatch):
    monkeypatch.setattr(TransformersTeacher, "__init__", lambda *_: pytest.fail("it answers again"))
    monkeypatch.chdir(resume.folder)
    stored = sorted((resume.folder / words[0]).glob("work/*/*"))
    said, files = resume(*words)
    assert re.findall(r"(\d+)%  loss", said)[0] == resumed_at
    assert ("holding out single turns" in said) == ("--keep-answers" in words)
    assert len(files) == len(stored) + 1 and files[-1].name == "run.json"
    assert read_checkpoint(next(f for f in files if f.suffix == ".pt"))["update"] == 14
    assert stat.S_IMODE(files[0].parent.stat().st_mode) == 0o700

    said, again = resume(*words)
    assert again == files and "%  loss" not in said


def test_a_checkpoint_resumes_under_the_name_that_a_longer_recipe_gave_it(resume):
    [stored] = resume.folder.glob("plain/work/*/fit-*")
    stored.rename(stored.with_name("fit-0fd5c4617cc6.pt"))
    assert re.findall(r"(\d+)%  loss", resume("plain")[0])[0] == "64"


def test_a_run_keeps_the_prompt_limit_that_it_began_with_until_one_is_given(resume):
    for _ in range(2):
        assert "resuming with --max-prompt-tokens 512" in resume("plain")[0]
    said, files = resume("plain", "--max-prompt-tokens=4096", "--epochs=1")
    assert "resuming" not in said and len({file.parent for file in files}) == 2


def test_a_new_run_takes_long_prompts(resume):
    with (resume.folder / "prompts.jsonl").open("a") as prompts:
        print(json.dumps({"messages": [{"role": "user", "content": "x" * 600}]}), file=prompts)
    said, files = resume("new", "--epochs=1")
    shard = read_shard(next(file for file in files if file.name.startswith("features")))
    assert "skipped" not in said and max(sample.prompt_length for sample in shard) == 607
