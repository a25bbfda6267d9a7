"""The linear layer on 8-bit weights: alone for drafts, and as an exact screen of the lm_head."""

import pytest
import torch

from sgl_eagle3_srt.cpu.kernels.graph import Graph
from sgl_eagle3_srt.cpu.kernels.linear import Accuracy, is_screening, linear, repack_weights

SHAPES = [(4001, 70), (131, 2100)]  # neither fills its last panel or block
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture(autouse=True)
def screening(kernels):
    if kernels in ("amx", "torch"):
        pytest.skip("these have no 8-bit kernel")
    is_screening[0] = True
    yield
    is_screening[0] = False


def logits(x, weight, accuracy=Accuracy.SCREENED):
    return linear(x, weight, unrounded=True, accuracy=accuracy)


@DTYPES
@pytest.mark.parametrize("shape", SHAPES)
def test_a_coarse_row_is_close_and_the_same_in_any_batch(shape, dtype):
    weight, bias = torch.randn(shape).to(dtype), torch.randn(shape[0]).to(dtype)
    x = (torch.randn(70, shape[1]) * torch.logspace(-6, 6, 70)[:, None]).to(dtype)
    exact, coarse = (linear(x, weight, bias, accuracy=how) for how in list(Accuracy)[:2])
    errors = (coarse - exact).float().norm(dim=1) / exact.float().norm(dim=1)
    assert 0.001 < errors.max() < 0.02
    for rows in range(1, 10):
        assert torch.equal(linear(x[:rows], weight, bias, accuracy=Accuracy.COARSE), coarse[:rows])


def test_the_largest_sums_do_not_overflow():
    weight, x = torch.ones(64, 8192), torch.ones(1, 8192)
    torch.testing.assert_close(logits(x, weight, Accuracy.COARSE), torch.full((1, 64), 8192.0))


@DTYPES
@pytest.mark.parametrize("shape", SHAPES)
def test_a_screen_finds_the_exact_argmax_among_near_ties(shape, dtype):
    weight, x = torch.randn(shape), torch.randn(70, shape[1]).to(dtype)
    weight[::13] = weight[0] * (1 + 0.004 * torch.randn_like(weight[::13]))
    weight[-1] = weight[13]  # an exact tie goes to the lower id
    weight, x[:40] = weight.to(dtype), x[:40] + weight[0].to(dtype)
    exact, screened = logits(x, weight, Accuracy.EXACT), logits(x, weight)
    assert not torch.equal(logits(x, weight, Accuracy.COARSE).argmax(1), exact.argmax(1))
    assert torch.equal(screened.argmax(1), exact.argmax(1))
    assert torch.equal(screened.amax(1), exact.amax(1))
    assert (screened >= exact).all() and (screened[40:] > exact[40:]).float().mean() > 0.3


def test_the_bound_holds_where_x_points_along_the_rounding_error():
    weight = torch.randn(4096, 64)
    scales = weight.abs().amax(1, keepdim=True) / 127
    x = (weight - (weight / scales).round() * scales)[:100]
    assert (logits(x, weight) >= logits(x, weight, Accuracy.EXACT)).all()


@pytest.mark.parametrize("value", [0, 1e-42, 1e30, torch.inf, torch.nan])
def test_extreme_states_give_the_exact_argmax(value):
    weight, x = torch.randn(4096, 64), torch.randn(2, 64)
    x[0] *= value
    x[1, 5] = value
    assert torch.equal(logits(x, weight).argmax(1), logits(x, weight, Accuracy.EXACT).argmax(1))


def test_a_graph_follows_the_switch_and_updated_weights():
    weight, x = torch.randn(4096, 64).bfloat16().float(), torch.randn(3, 64)
    logits(x, weight)
    graph = Graph()
    y = graph.record(lambda: logits(x, weight))
    weight.copy_(torch.randn(4096, 64))
    repack_weights()
    exact = logits(x, weight, Accuracy.EXACT)
    graph.replay()
    assert torch.equal(y.argmax(1), exact.argmax(1)) and not torch.equal(y, exact)
    is_screening[0] = False
    graph.replay()
    assert torch.equal(y, exact)
