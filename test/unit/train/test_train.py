import json
import shutil

import pytest
import torch
from torch.testing import assert_close

from sgl_eagle3.check import check
from sgl_eagle3.cli.main import main
from sgl_eagle3.train import fit
from sgl_eagle3.train.corpus import mix
from sgl_eagle3.train.muon import orthogonalized
from sgl_eagle3.train.samples import Sample
from sgl_eagle3.train.student import frequent_tokens
from sgl_eagle3.train.teacher import Teacher
from support import tiny


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.Target(tmp_path_factory.mktemp("target"))


@pytest.fixture
def train(target, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("".join(f"question {number}\n" for number in range(40)))

    def run(out, *options, model=target.folder):
        sizes = ["--max-new-tokens=24", "--draft-vocab-size=200", "--epochs=10"]
        command = ["train", model, "--prompts", prompts, "--out", out, *sizes, *options]
        return main([str(word) for word in command])

    return run


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_batched_answers_and_states_are_those_of_each_prompt_alone(tmp_path, family):
    target, taps = tiny.Target(tmp_path, family), (0, 3, tiny.LAYERS)
    stops = list(range(0, tiny.VOCAB, 12))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    prompts = [[7, 8, 9, *rest] for rest in tiny.prompts(1, 14, 5, 5, 9, 2)]
    samples = Teacher(tmp_path, taps, torch.device("cpu")).answer(prompts, 16)

    assert len({len(sample.answer) for sample in samples}) > 2
    for prompt, sample in zip(prompts, samples, strict=True):
        alone = target.model.generate(
            torch.tensor([prompt]), max_new_tokens=16, do_sample=False, eos_token_id=stops
        )
        assert sample.tokens.tolist() == alone[0].tolist()
        states = [target.states(alone[:, :-1], layers)[0][0] for layers in (taps, ())]
        assert_close(sample.states.float(), torch.cat(states, -1), atol=1e-2, rtol=1e-2)


def test_the_head_passes_the_check_without_a_finding(train, target, tmp_path):
    assert train(tmp_path / "head") == 0
    report = check(str(target.folder), str(tmp_path / "head"))
    assert report.findings == ()
    assert (report.plan.taps, report.plan.draft_vocab_size) == ((2, 4, 5), 200)


def test_an_interrupted_run_resumes_to_the_same_weights(train, tmp_path, monkeypatch):
    assert train(tmp_path / "whole") == 0
    save, updates = fit._save, []

    def save_then_interrupt(path, parts, update, spent):
        save(path, parts, update, spent)
        updates.append(update)
        if update == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(fit, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(fit, "_save", save_then_interrupt)
    assert train(tmp_path / "resumed") == 130
    monkeypatch.setattr(Teacher, "answer", lambda *_: pytest.fail("it answered again"))
    assert train(tmp_path / "resumed") == 0
    assert updates == list(range(1, 11))
    whole, resumed = ((tmp_path / run / "model.safetensors") for run in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()


def test_a_time_limit_ends_the_run_and_still_writes_a_head(train, target, tmp_path):
    assert train(tmp_path / "head", "--minutes=0.03", "--epochs=1000000") == 0
    assert check(str(target.folder), str(tmp_path / "head")).verdict == "ok"


def test_a_model_is_never_overwritten(train, target, tmp_path, capsys):
    copy = shutil.copytree(target.folder, tmp_path / "copy")
    assert train(copy, model=copy) == 1
    assert "already holds a model" in capsys.readouterr().err
    assert {f.name for f in copy.iterdir()} == {f.name for f in target.folder.iterdir()}


def test_prompts_that_are_all_too_long_are_explained(train, tmp_path, capsys):
    assert train(tmp_path / "head", "--max-prompt-tokens=3") == 1
    assert "raise --max-prompt-tokens from 3" in capsys.readouterr().err


def test_files_take_turns_until_they_run_out():
    mixed = mix([["a1", "a2", "a3"], ["b1"]], seed=0)
    assert [row[0] for row in mixed] == list("abaa") and len(set(mixed)) == 4


def test_the_draft_vocabulary_takes_used_tokens_and_pads_with_the_lowest_ids():
    samples = [Sample(torch.tensor([90, 70, 70]), torch.empty(0), 1)] * 2
    assert frequent_tokens(samples, 100, 5).tolist() == [0, 1, 2, 70, 90]


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_muon_sets_singular_values_to_one(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert_close(orthogonalized(matrix), left @ right, atol=1e-3, rtol=0)
