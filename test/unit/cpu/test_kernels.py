import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from sgl_eagle3_srt.cpu.kernels import library, rowwise
from sgl_eagle3_srt.cpu.kernels.graph import Graph
from sgl_eagle3_srt.cpu.kernels.linear import linear, repack_weights


@pytest.mark.parametrize("stored_as", [torch.bfloat16, torch.float16, torch.float32])
def test_linear_matches_torch_at_any_size(kernels, stored_as):
    for inputs, outputs in [(1, 1), (64, 32), (70, 45), (2100, 100)]:
        weight, bias = torch.randn(outputs, inputs).to(stored_as).float(), torch.randn(outputs)
        for rows in [*range(1, 11), 17, 75]:
            x = torch.randn(rows, inputs + 3)[:, 3:]
            expected = F.linear(x.double(), weight.double(), bias.double()).float()
            assert_close(linear(x, weight, bias), expected, atol=5e-4, rtol=1e-5)


def test_float32_inputs_keep_all_their_bits(c_kernels):
    x = torch.randn(23, 70) * torch.logspace(-20, 20, 70)
    assert torch.equal(linear(x, torch.eye(70)), x)


def test_in_bfloat16_only_the_result_is_rounded(c_kernels):
    for inputs, outputs in [(1, 1), (64, 32), (71, 45), (2100, 100)]:
        weight, bias = torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs).bfloat16()
        for rows in [*range(1, 11), 17, 33, 530]:
            x = torch.randn(rows, inputs + 3).bfloat16()[:, 3:]
            sums = linear(x, weight, bias, unrounded=True)
            expected = F.linear(x.double(), weight.double(), bias.double()).float()
            assert_close(sums, expected, atol=5e-4, rtol=1e-5)
            assert torch.equal(linear(x, weight, bias), sums.bfloat16())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_gives_the_same_bits_alone_and_in_a_batch(c_kernels, dtype):
    weight, x = torch.randn(96, 576).bfloat16().to(dtype), torch.randn(300, 576).to(dtype)
    assert torch.equal(linear(x, weight), torch.cat([linear(row[None], weight) for row in x]))


def test_a_wrong_width_fails_in_the_words_that_cuda_users_meet(kernels):
    with pytest.raises(RuntimeError, match=r"128x144 and 192x48"):
        linear(torch.zeros(128, 144), torch.zeros(48, 192))


def test_a_graph_follows_updated_weights_even_when_they_no_longer_fit_16_bits(kernels):
    weight, x = torch.randn(40, 16).bfloat16().float(), torch.randn(3, 16)
    linear(x, weight)
    graph = Graph()
    y = graph.record(lambda: linear(x, weight))
    weight.copy_(torch.randn(40, 16))
    repack_weights()
    graph.replay()
    assert_close(y, x @ weight.T)


def test_norms_match_torch(c_kernels):
    x, residual, weight = torch.randn(5, 3, 70) * 30, torch.randn(5, 3, 70), torch.randn(70)
    assert_close(rowwise.rms_norm(x, weight, 1e-5), F.rms_norm(x, (70,), weight, 1e-5))
    normed, total = rowwise.add_rms_norm(x, residual, weight, 0.5)
    assert_close(total, x + residual)
    assert_close(normed, F.rms_norm(x + residual, (70,), weight, 0.5))


def test_silu_matches_torch_over_its_whole_range(c_kernels):
    gate = torch.cat([torch.linspace(-200, 200, 401), torch.randn(602)])[None].repeat(3, 1)
    up = torch.randn_like(gate)
    found = rowwise.silu_and_mul(torch.cat([gate, up], 1))
    assert_close(found, F.silu(gate) * up, atol=1e-30, rtol=1e-6)


@pytest.mark.parametrize("rotary_dim", [16, 8])
def test_rotation_matches_complex_multiplication(c_kernels, rotary_dim):
    half, positions = rotary_dim // 2, torch.tensor([0, 7, 3, 49])
    angles = torch.rand(50, half) * 6
    qkv = torch.randn(4, 7, 16)
    expected = qkv.clone()
    pairs = torch.complex(qkv[:, :5, :half], qkv[:, :5, half:rotary_dim])
    turned = pairs * torch.polar(torch.ones(()), angles[positions, None])
    expected[:, :5, :rotary_dim] = torch.cat([turned.real, turned.imag], -1)
    q, k, _ = qkv.flatten(1).split([48, 32, 32], 1)
    rowwise.rotate_(q, k, positions, torch.cat([angles.cos(), angles.sin()], 1), 16)
    assert_close(qkv, expected)


def test_the_small_operators_in_bfloat16_round_what_float32_gives(c_kernels):
    def results(x, residual, weight, cos_sin):
        q, k = x.clone().split([48, 22], 1)
        rowwise.rotate_(q, k[:, :16], torch.arange(5), cos_sin, 16)
        total = rowwise.add_rms_norm(x, residual, weight, 1e-5)[1]
        return q, k, total, rowwise.rms_norm(x, weight, 1e-5), rowwise.silu_and_mul(x)

    given = [torch.randn(shape).bfloat16() for shape in [(5, 70), (5, 70), (70,), (5, 16)]]
    exact = results(*(each.float() for each in given))
    assert_close(results(*given), [each.bfloat16() for each in exact])


@pytest.fixture
def fresh_library(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library.library.cache_clear()
    yield library.library
    library.library.cache_clear()


@pytest.mark.skipif(library.runnable() == ["torch"], reason="nothing is compiled here")
@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_torch_serves(fresh_library, monkeypatch, caplog, compiler):
    monkeypatch.setenv("CC", compiler)
    assert fresh_library() is None
    assert "remedy: install gcc" in caplog.text


@pytest.mark.skipif(len(library.runnable()) < 3, reason="this processor has only one set")
def test_an_old_compiler_gets_the_sets_that_it_knows(fresh_library, monkeypatch, caplog):
    monkeypatch.delenv("XDG_CACHE_HOME")
    for name in library.runnable()[:-2]:
        unknown = library.InstructionSet(16, ("-mno-such-instructions",))
        monkeypatch.setitem(library.INSTRUCTION_SETS, name, unknown)
    assert fresh_library().lanes == 8 and not caplog.text


def test_another_processor_gets_torch_and_cannot_ask_for_more(fresh_library, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "SVE256")
    monkeypatch.setenv(library.VARIABLE, "avx2")
    with pytest.raises(ValueError, match="'avx2'; this processor runs torch"):
        fresh_library()
    monkeypatch.delenv(library.VARIABLE)
    assert fresh_library() is None
