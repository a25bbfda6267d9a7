import pytest
import torch

from sgl_eagle3_srt.cpu.kernels import library


@pytest.fixture(params=[*library.INSTRUCTION_SETS, "torch"])
def kernels(request, monkeypatch):
    """Each set of kernels that this processor can run, on two threads."""
    if request.param not in library.runnable():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv(library.VARIABLE, request.param)
    library.library.cache_clear()
    assert (library.library() is None) == (request.param == "torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield request.param
    torch.set_num_threads(threads)
    library.library.cache_clear()


@pytest.fixture
def c_kernels(kernels):
    if kernels == "torch":
        pytest.skip("torch is the reference")
