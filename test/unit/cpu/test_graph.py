"""A recorded graph must help and hurt as a CUDA graph does."""

import pytest
import torch
from torch.testing import assert_close

from sgl_eagle3_srt.cpu.kernels.graph import Graph, HostReadError, launch_python
from sgl_eagle3_srt.cpu.kernels.linear import linear


def test_replay_recomputes_kernels_and_torch_operators_from_the_buffer(kernels):
    weight, x = torch.randn(24, 24) / 5, torch.zeros(3, 24)

    def forward():
        hidden, skipped = x, []
        for _ in range(6):
            hidden = linear(linear(hidden, weight), weight)
            skipped.append(hidden[:, :2])  # a view keeps its memory from being reused
            total = torch.zeros(3, 24).add_(hidden.tanh())
            hidden = linear(total, weight)
        values, indices = hidden.topk(4)
        return values, indices.t().contiguous(), torch.cat(skipped)

    forward()
    graph = Graph()
    outputs = graph.record(forward)
    for _ in range(2):
        x.copy_(torch.randn(3, 24))
        graph.replay()
        assert_close(outputs, forward())


def test_dead_results_give_their_memory_to_later_ones(c_kernels):
    weight, addresses = torch.eye(16), set()

    def forward():
        hidden = torch.ones(2, 16)
        for _ in range(30):
            hidden = linear(hidden, weight)
            addresses.add(hidden.data_ptr())

    linear(torch.ones(1, 16), weight)
    Graph().record(forward)
    assert len(addresses) == 2


def test_python_does_not_run_again_so_numbers_freeze_and_a_rebound_buffer_goes_stale():
    state = {"buffer": torch.ones(2), "factor": 3}
    graph = Graph()
    result = graph.record(lambda: state["buffer"] * state["factor"])
    state["buffer"].fill_(2)
    state.update(buffer=torch.full((2,), 50.0), factor=7)
    graph.replay()
    assert result.tolist() == [6, 6]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0] > 0),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.repeat_interleave(x.long()),
    ],
)
def test_reading_values_on_the_host_fails_the_capture(read):
    with pytest.raises(HostReadError, match="reads a tensor on the host"):
        Graph().record(lambda: read(torch.ones(3)))


def test_a_python_kernel_may_read_values_and_runs_on_every_replay():
    x = torch.tensor([1.0, -2.0, 3.0])
    graph = Graph()
    result = graph.record(lambda: launch_python(lambda y: y[y > 0].sum(), x + 1) * 2)
    x[1] = 9
    graph.replay()
    assert result == 2 * (2 + 10 + 4)
