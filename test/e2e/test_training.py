"""Training through SGLang, and trained heads in the server."""

import re
import resource

import psutil
import pytest
import torch
from torch.testing import assert_close

from sgl_eagle3.cli.main import parse_arguments
from sgl_eagle3.cli.train import settings_from
from sgl_eagle3.errors import UserError
from sgl_eagle3.teacher import in_sglang
from sgl_eagle3.teacher.in_sglang import SglangTeacher, recording_server
from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from sgl_eagle3.teacher.recording import REQUEST_PREFIX, HiddenStateRecording, new_recording
from sgl_eagle3.train.corpus import hold_out, read_usable
from sgl_eagle3.train.run import train
from support import eagle, tiny

SMALL_SERVER = ["--max-total-tokens", "4096", "--cuda-graph-backend-decode", "disabled"]


@pytest.mark.slow
def test_a_head_trained_through_sglang_at_tp_2_is_accepted_as_training_said(
    launch, target_of, tmp_path
):
    target, out, said = target_of("gpt_oss"), tmp_path / "head", []
    (tmp_path / "prompts.txt").write_text("\n".join(str(number * 7919) for number in range(150)))
    files = [str(target.folder), "--prompts", str(tmp_path / "prompts.txt"), "--out", str(out)]
    options = ["--max-new-tokens=24", "--draft-vocab-size=224", "--engine=sglang", "--tp-size=2"]
    arguments = parse_arguments(["train", *files, *options, *SMALL_SERVER])
    train(settings_from(arguments), said.append, launch.fork)
    promised = float(re.findall(r"accept length (\S+)", "\n".join(said))[-1])

    _, held_out = hold_out(read_usable(sorted(out.glob("work/*/features-*"))))
    in_transformers = TransformersTeacher(target.folder, (2, 4, 5), (), torch.device("cpu"))
    expected = in_transformers.read([sample.tokens[:-1] for sample in held_out])
    assert_close([sample.states for sample in held_out], expected, atol=1e-2, rtol=1e-2)

    prompts = [sample.prompt for sample in held_out]
    stock = {"SGL_EAGLE3": "0"}
    with launch(*eagle.flags(target, out, graphs=eagle.EAGER), env=stock) as server:
        answers = eagle.assert_lossless(server, target, prompts, [24] * len(prompts))
    assert eagle.accept_length(answers) == pytest.approx(promised, rel=0.03)
    untrained = tiny.TrainedHead(tmp_path / "untrained", target, updates=0)
    rounds = [n for s in held_out for n in untrained.chain_rounds(s.prompt, s.answer.tolist(), 3)]
    assert eagle.accept_length(answers) > 1.3 + sum(rounds) / len(rounds)


def test_sglang_records_transformers_states_and_ends_with_its_trainer(launch, target, tmp_path):
    taps = (1, 3, tiny.LAYERS)
    texts = [torch.tensor(prompt) for prompt in tiny.prompts(70, 5, 70, 31)]
    flags = [*SMALL_SERVER, "--chunked-prefill-size", "32"]
    owner = new_recording(taps)
    recording = owner.__enter__()
    with recording_server(target.folder, recording, flags, tmp_path / "log", launch.fork) as server:
        recorded = SglangTeacher(server, recording).read(texts)
        owner.__exit__(None, None, None)
        assert server.process.wait() == -9
    expected = TransformersTeacher(target.folder, taps, (), torch.device("cpu")).read(texts)
    assert_close(recorded, expected, atol=1e-2, rtol=1e-2)


@pytest.mark.slow
def test_sglang_cuts_answers_bounds_its_files_and_survives_a_full_disk(
    launch, target, tmp_path, monkeypatch
):
    taps, prompts, counts, waiting = (1, 3), tiny.prompts(9, 30, 4), [], []
    texts = [torch.tensor(prompt) for prompt in tiny.prompts(40, 40, 40, 40, 40)]
    in_transformers = TransformersTeacher(target.folder, taps, (), torch.device("cpu"))
    expected = [sample.tokens.tolist() for sample in in_transformers.answer(prompts, 40)]
    take = HiddenStateRecording.take

    def count_and_take(recording, *request):
        waiting.append(len(list(recording.folder.glob("*.safetensors"))))
        return take(recording, *request)

    monkeypatch.setattr(HiddenStateRecording, "take", count_and_take)
    monkeypatch.setattr(in_sglang, "READ_TOKENS", 100)
    flags = [*SMALL_SERVER, "--incremental-streaming-output"]
    with (
        new_recording(taps) as recording,
        recording_server(target.folder, recording, flags, tmp_path / "log", launch.fork) as server,
    ):
        teacher = SglangTeacher(server, recording)
        whole = teacher.answer(prompts, 40, lambda count: counts.append(count) or True)
        assert [sample.tokens.tolist() for sample in whole] == expected and sum(counts) == 120
        for cut, tokens in zip(
            teacher.answer(prompts, 400, lambda _: False), expected, strict=True
        ):
            assert 16 <= len(cut.answer) < 400
            assert cut.tokens.tolist()[: len(tokens)] == tokens[: len(cut.tokens)]

        assert_close(teacher.read(texts), in_transformers.read(texts), atol=1e-2, rtol=1e-2)
        assert waiting == [2, 1, 2, 1, 1]

        leader = psutil.Process(server.process.pid)
        for process in leader.children(recursive=True):
            process.rlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
        with pytest.raises(UserError, match="(?s)cannot write hidden states.*set TMPDIR"):
            teacher.read([torch.tensor(tiny.prompts(400)[0])])
        assert teacher.read(texts[:1])[0].shape == (40, 3 * tiny.HIDDEN)


def test_a_folder_that_no_trainer_made_is_refused_and_kept(launch, target, tmp_path):
    (tmp_path / "thesis.txt").write_text("years of work")
    env = HiddenStateRecording(tmp_path, (1, 2, 3)).environment()
    failure = launch.failing(*eagle.flags(target), env=env)
    assert failure.status == 1 and "names no folder that a trainer has made" in failure.log
    assert (tmp_path / "thesis.txt").read_text() == "years of work"


def test_an_abandoned_recording_takes_only_its_own_files(tmp_path):
    recording = HiddenStateRecording(tmp_path, (1,))
    recording.put(f"{REQUEST_PREFIX}a", 0, torch.ones(2, 2))
    (tmp_path / "other.safetensors").touch()
    recording.discard()
    assert [path.name for path in tmp_path.iterdir()] == ["other.safetensors"]
