"""`train` fits a head to a window, and records it."""

import pytest
import torch

from sgl_eagle3.check import check
from sgl_eagle3.samples import Sample
from sgl_eagle3.train import window
from sgl_eagle3.train.pointing import pointing_loss


def weights(head):
    return (head / "model.safetensors").read_bytes()


def test_the_usual_window_holds_most_texts():
    assert window.usual_window([40] * 10) == 512
    assert window.usual_window([1024] * 19 + [9000]) == 1024
    assert window.usual_window([100] * 8 + [1025] * 3) == 2048


def test_nothing_points_beyond_the_window():
    sample = Sample(torch.tensor([1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 9]), None, 8)
    queries, keys = torch.randn(3, 1, 4), torch.randn(10, 1, 4, requires_grad=True)
    pointing_loss([sample], queries, keys, 3).backward()
    assert keys.grad.isfinite().all() and not keys.grad[:5].any()


@pytest.mark.slow
def test_a_window_is_trained_for_recorded_and_kept(train, target, tmp_path):
    out, found = tmp_path / "head", {}

    def plan(head):
        report = check(str(target.folder), str(head))
        assert report.findings == () and report.plan.sliding_window is None
        return report.plan

    for options in ((), ("--window=0",), ("--window=8",)):
        assert train(out, "--epochs=1", *options) == 0
        found[plan(out).recommended_window] = weights(out)
    assert found[512] == found[None] != found[8]
    assert train(tmp_path / "tuned", "--epochs=1", "--from", out) == 0
    assert plan(tmp_path / "tuned").recommended_window == 8


@pytest.mark.slow
def test_a_run_that_began_without_a_window_ends_so(train, tmp_path, monkeypatch):
    monkeypatch.setattr("sgl_eagle3.train.run.usual_window", lambda _: 8)
    assert train(tmp_path / "earlier", "--window=0") == 0
    earlier = weights(tmp_path / "earlier")
    assert train(tmp_path / "earlier") == train(tmp_path / "new") == 0
    assert weights(tmp_path / "earlier") == earlier != weights(tmp_path / "new")
