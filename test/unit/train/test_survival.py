"""Runs that are cut short, and runs on several ranks, end where a plain run does."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from sgl_eagle3.train import fit
from sgl_eagle3.train.storage import read_checkpoint
from support import saved_gradients

ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def weights(out):
    return (out / "model.safetensors").read_bytes()


@pytest.fixture
def whole(train, tmp_path):
    assert train(tmp_path / "whole") == 0
    return weights(tmp_path / "whole")


def test_kill_9_loses_nothing(whole, command, train, tmp_path, monkeypatch):
    words = [sys.executable, "-m", "sgl_eagle3", *command(tmp_path / "head")]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=ONE_THREAD) as run:
        next(line for line in run.stdout if "loss" in line)
        run.kill()
    assert run.returncode == -signal.SIGKILL and not (tmp_path / "head/config.json").exists()
    monkeypatch.setattr(TransformersTeacher, "__init__", lambda *_: pytest.fail("it loaded again"))
    assert train(tmp_path / "head") == 0
    assert weights(tmp_path / "head") == whole


def test_ctrl_c_resumes_at_the_last_checkpoint(whole, train, tmp_path, monkeypatch):
    save, updates = fit.write_checkpoint, []

    def save_then_interrupt(path, values):
        save(path, values)
        updates.append(values["update"])
        if len(updates) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(fit, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(fit, "_SAVING_SHARE", 1)
    monkeypatch.setattr(fit, "write_checkpoint", save_then_interrupt)
    assert train(tmp_path / "head") == 130
    assert train(tmp_path / "head") == 0
    assert updates == list(range(1, len(updates) + 1))
    assert weights(tmp_path / "head") == whole


def test_a_full_disk_is_explained_and_the_run_resumes(whole, train, tmp_path, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for unwritten in ("features-", "fit-"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            assert train(tmp_path / "head") == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert unwritten in capsys.readouterr().err
        assert not list(tmp_path.glob("head/work/*/*.partial"))
        assert train(tmp_path / "head") == 0
        assert weights(tmp_path / "head") == whole
        next(tmp_path.glob("head/work/*/fit-*")).unlink()


@pytest.mark.parametrize("file", ["features-*", "answers-*", "fit-*", "run.json"])
def test_a_damaged_file_is_named(whole, train, tmp_path, capsys, file):
    path = next(tmp_path.glob(f"whole/work/*/{file}"))
    path.write_bytes(path.read_bytes()[:20])
    assert train(tmp_path / "whole") == 1
    assert f"{path.name} is damaged" in capsys.readouterr().err
    path.unlink()
    assert train(tmp_path / "whole") == 0


def test_a_later_format_is_refused(whole, train, tmp_path, capsys):
    path = next(tmp_path.glob("whole/work/*/features-*"))
    save_file({"x": torch.ones(1)}, path, {"format": "sgl-eagle3-features", "version": "2"})
    assert train(tmp_path / "whole") == 1
    assert "upgrade sgl-eagle3" in capsys.readouterr().err


@pytest.mark.slow
def test_two_gloo_ranks_give_one_ranks_gradients(command, train, tmp_path, monkeypatch):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [saved_gradients.__file__, tmp_path / "two.safetensors", *command(tmp_path / "two")]
    two = subprocess.run([*torchrun, *loopback, *script], env=ONE_THREAD, capture_output=True)
    assert two.returncode == 0, two.stderr.decode()
    assert two.stdout.count(b"the head is in") == 1

    monkeypatch.setattr(fit.Learner, "update", saved_gradients.saving(tmp_path / "one.safetensors"))
    monkeypatch.setattr(fit, "passes", saved_gradients.one_text_a_pass)
    assert train(tmp_path / "one") == 0
    one, two = (load_file(tmp_path / f"{name}.safetensors") for name in ("one", "two"))
    assert all(gradient.any() for gradient in one.values())
    assert_close(two, one, atol=1e-3, rtol=2e-2)
    saved = read_checkpoint(next(tmp_path.glob("two/work/*/fit-*")))["states"][1]["state"]
    assert [bool(state["momentum"].any()) for state in saved.values()] == [True] * 8
