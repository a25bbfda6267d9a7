"""`train` fits a head to a window, and records it."""

import pytest
import torch

from sgl_eagle3.check import check
from sgl_eagle3.samples import Sample
from sgl_eagle3.train.design import usual_window
from sgl_eagle3.train.loss import pointing_loss


def weights(head):
    return (head / "model.safetensors").read_bytes()


def test_the_usual_window_holds_most_texts():
    assert usual_window([40] * 10, 0.9) == 512
    assert usual_window([1024] * 19 + [9000], 0.9) == 1024
    assert usual_window([100] * 8 + [1025] * 3, 0.9) == 2048
    assert usual_window([1024] * 19 + [9000], 1) == 16384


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
