"""Tests that need only torch also run small on the CPU, so that they are sound when a GPU comes."""

import pytest
import torch

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])
def device(request):
    return request.param


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return "cuda"


@pytest.fixture
def graphed(device):
    """`result, replay = graphed(function)`; each replay fills the result anew."""

    def capture(function):
        if device == "cpu":
            from sgl_eagle3_srt.cpu.kernels.graph import Graph

            graph = Graph()
            return graph.record(function), graph.replay
        warm_up = torch.cuda.Stream()
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):
            function()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return function(), graph.replay

    return capture
