"""`probe` on tiny targets, through the command and real servers, and on the demo's model."""

import functools
import json
import signal
import tempfile

import pytest
import torch

from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.cli.main import main
from sgl_eagle3.probe import run
from sgl_eagle3.probe.diagnosis import diagnose
from sgl_eagle3.probe.subject import Subject
from sgl_eagle3.prompts import builtin_prompts
from sgl_eagle3.teacher.chat import Chat
from support import eagle, tiny

CPU = torch.device("cpu")
IDS = "eagle_aux_hidden_state_layer_ids"
WORDS = ["ant", "bee", "cat", "dog", "elk", "fox", "gnu", "hen"]


def declaring(source, folder, nested=None, tensors=lambda values: values, **changes):
    def config(values):
        inner = values["eagle_config"] | (nested or {})
        return (
            values | changes | {"eagle_config": {k: v for k, v in inner.items() if v is not None}}
        )

    return tiny.edited_copy(source, folder, config, tensors)


@pytest.fixture
def probe(target, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("\n".join(WORDS))

    def probe(head, *options, target=target):
        given = [target.folder, head, "--prompts", tmp_path / "prompts.txt", *options]
        status, printed = main(["probe", *map(str, given)]), capsys.readouterr()
        return status, json.loads(printed.out) if "--json" in options else printed.out + printed.err

    return probe


@pytest.mark.slow
def test_a_head_with_unusual_settings_comes_back_and_serves_as_predicted(
    launch, probe, target, head_of, tmp_path
):
    head = head_of("llama", embedding="head", switches=("norm_before_residual",), updates=200)
    usual = declaring(
        head.folder, tmp_path / "usual", {"embedding": "target"}, norm_before_residual=False
    )
    status, report = probe(usual, "--json", "--out", tmp_path / "cured")
    changes = {change["setting"]: change["best"] for change in report["changes"]}
    assert (status, changes) == (0, {"embedding": "head", "norm_before_residual": True})
    assert all(change["gain"] > 0 for change in report["changes"])
    assert report["accept_length"]["best"] > 1.1 * report["accept_length"]["declared"]
    prompts = [Chat(target.folder).prompt([{"role": "user", "content": word}]) for word in WORDS]
    with launch(*eagle.flags(target, tmp_path / "cured")) as server:
        answers = eagle.greedy(server, prompts, [128] * len(prompts))
        assert eagle.codes(server) == []
    assert eagle.accept_length(answers) == pytest.approx(report["accept_length"]["best"], rel=0.03)


@pytest.mark.slow
def test_sglang_on_two_ranks_gives_the_same_figures(launch, probe, target_of, head_of, monkeypatch):
    monkeypatch.setattr(
        run, "recorded_texts", functools.partial(run.recorded_texts, spawn=launch.fork)
    )
    ask = functools.partial(probe, head_of("gpt_oss").folder, "--json", target=target_of("gpt_oss"))
    (_, expected), (_, found) = ask(), ask("--tp-size", "2", *eagle.GRAPHS)
    assert (found["verdict"], found["reading"]) == (expected["verdict"], expected["reading"])
    assert found["accept_length"] == pytest.approx(expected["accept_length"], rel=0.01)


@pytest.mark.slow
def test_a_head_that_the_check_refuses_for_its_taps_is_rescued(probe, target, head_of, tmp_path):
    head = head_of("llama", taps=(1, 6), draft_vocab_size=256, token_map="none")
    lost = declaring(head.folder, tmp_path / "lost", {IDS: None})
    assert main(["check", str(target.folder), str(lost)]) == 1
    status, text = probe(lost, "--out", tmp_path / "found")
    assert status == 0 and "taps: unknown -> [" in text
    assert main(["check", str(target.folder), str(tmp_path / "found")]) == 0


def test_a_random_head_is_unrelated_and_nothing_is_written(probe, head_of, tmp_path):
    status, text = probe(head_of("llama", updates=0).folder, "--out", tmp_path / "out")
    assert status == 1 and "does not belong to this target" in text
    assert not (tmp_path / "out").exists()


def test_refusals_come_before_the_target_runs(probe, head, head_of, tmp_path):
    wide = tiny.edited_copy(
        head.folder, tmp_path / "wide", tensors=lambda t: t | {"fc.weight": torch.zeros(64, 300)}
    )
    refusals = [probe(wide), probe(head.folder, "--out", wide)]
    refusals.append(probe(head.folder, "--speculative-num-steps", 5))
    (tmp_path / "prompts.txt").write_text("same\n" * 9)
    refusals.append(probe(head.folder))
    causes = ["error[fc-width]", "already holds something", "--steps sets", "1 different prompts"]
    for (status, text), cause in zip(refusals, causes, strict=True):
        assert status == 1 and cause in text and "The head drafts" not in text


def test_the_hidden_states_go_with_a_terminated_probe(target, head, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    subject = Subject.read(target.folder, head.folder)
    prompts = [[{"role": "user", "content": word}] for word in WORDS]
    with (
        pytest.raises(SystemExit),
        run.recorded_texts(subject, prompts, "transformers", (), CPU, 0),
    ):
        assert list(tmp_path.glob("sgl-eagle3-probe-*/*.pt"))
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # or it would end pytest
        signal.raise_signal(signal.SIGTERM)
    assert not list(tmp_path.glob("sgl-eagle3-probe-*"))


@pytest.fixture(scope="module")
def real_texts():
    subject = Subject.read(local_folder(TARGET), HEAD)
    with run.recorded_texts(subject, builtin_prompts()[:6], "transformers", (), CPU, 0) as texts:
        yield texts


@pytest.mark.slow
@pytest.mark.parametrize("spoiled", [False, True])
def test_the_bundled_head_is_left_alone_or_gets_its_layers_back(real_texts, tmp_path, spoiled):
    """The layers of a tiny target are too alike to tell apart."""
    faults = {"nested": {IDS: [8, 19, 22]}, "norm_before_residual": True} if spoiled else {}
    subject = Subject.read(local_folder(TARGET), declaring(HEAD, tmp_path / "head", **faults))
    found = diagnose(subject, subject.scorer(CPU), real_texts, steps=2)
    expected = {"taps": (2, 15, 27), "norm_before_residual": False} if spoiled else {}
    assert {change.setting: change.best for change in found.changes} == expected
