"""Training through SGLang, and trained heads in the server."""

import re
import subprocess

import httpx
import pytest
import torch
from torch.testing import assert_close

from sgl_eagle3.cli.main import parse_arguments
from sgl_eagle3.cli.train import settings_from
from sgl_eagle3.errors import UserError
from sgl_eagle3.teacher import in_sglang
from sgl_eagle3.teacher.in_sglang import SglangTeacher, teacher_server
from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from sgl_eagle3.teacher.trainer import VARIABLE, Trainer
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


@pytest.mark.both_versions
def test_sglang_gives_transformers_states_and_ends_with_its_trainer(
    launch, target, tmp_path, monkeypatch
):
    taps = (1, 3, tiny.LAYERS)
    # More texts than a call takes, and more tokens than a pass.
    texts = [torch.tensor(prompt) for prompt in tiny.prompts(70, 5, 70, 31, *[2] * 70, 90)]
    monkeypatch.setattr(in_sglang, "READ_TOKENS", 320)
    monkeypatch.setenv("SGL_EAGLE3_RECORD", str(tmp_path / "traffic"))
    flags = [*SMALL_SERVER, "--chunked-prefill-size", "32", "--enable-mixed-chunk"]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as trainer:
        monkeypatch.setattr(in_sglang, "Trainer", lambda _, taps: Trainer(trainer.pid, taps))
        with teacher_server(target.folder, taps, flags, tmp_path / "log", launch.fork) as server:
            found = SglangTeacher(server).read(texts)
            without_a_key = httpx.post(f"{server.url}/eagle3/hidden_states", json={})
            assert without_a_key.status_code == 401 and server.key not in server.log
            trainer.kill()
            assert server.process.wait() == -9
    expected = TransformersTeacher(target.folder, taps, (), torch.device("cpu")).read(texts)
    assert_close(found, expected, atol=1e-2, rtol=1e-2)
    assert not (tmp_path / "traffic").exists()


@pytest.mark.slow
def test_sglang_cuts_answers_and_takes_the_users_own_key(launch, target, tmp_path):
    taps, prompts, counts = (1, 3), tiny.prompts(9, 30, 4), []
    in_transformers = TransformersTeacher(target.folder, taps, (), torch.device("cpu"))
    expected = [sample.tokens.tolist() for sample in in_transformers.answer(prompts, 40)]
    flags = [*SMALL_SERVER, "--incremental-streaming-output", *eagle.ADMIN]
    with teacher_server(target.folder, taps, flags, tmp_path / "log", launch.fork) as server:
        teacher = SglangTeacher(server)
        whole = teacher.answer(prompts, 40, lambda count: counts.append(count) or True)
        assert [sample.tokens.tolist() for sample in whole] == expected and sum(counts) == 120
        for cut, tokens in zip(
            teacher.answer(prompts, 400, lambda _: False), expected, strict=True
        ):
            assert 16 <= len(cut.answer) < 400
            assert cut.tokens.tolist()[: len(tokens)] == tokens[: len(cut.tokens)]
        assert teacher.read([whole[0].tokens])[0].shape == (49, 3 * tiny.HIDDEN)


def test_a_variable_that_no_trainer_set_is_named(monkeypatch):
    monkeypatch.setenv(VARIABLE, "1")
    with pytest.raises(UserError, match="names no trainer"):
        Trainer.of_this_server()
