"""The Triton softmax, and the loss that uses it, against their plain reference implementations."""

import pytest
import torch
from torch.testing import assert_close

from sgl_eagle3.train import loss
from support.plain_loss import plain_loss


@pytest.mark.parametrize("columns", [1, 4096, 32_000, 201_088])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_the_softmax(cuda, columns, dtype, tolerance):
    from sgl_eagle3.train.softmax_kernel import softmax_in_place

    torch.manual_seed(0)
    logits = (40 * torch.randn(33, columns, device=cuda) - 300).to(dtype)
    shares, exact = logits.clone(), logits.float()
    assert_close(softmax_in_place(shares), exact.logsumexp(-1))
    assert_close(shares.float(), exact.softmax(-1), atol=tolerance, rtol=1e-3)


def test_the_loss_in_value_and_gradient(device):
    tokens, hidden, vocabulary = (4500, 2880, 32_000) if device == "cuda" else (45, 32, 320)
    torch.manual_seed(0)
    with torch.device(device):
        rows = torch.randn(vocabulary, hidden) / hidden**0.5
        objective = loss.Objective(rows, rows, 0.5, torch.rand(hidden) / hidden)
        output, final = torch.randn(tokens, hidden, requires_grad=True), torch.randn(tokens, hidden)
        counted = torch.rand(tokens)
    fused = loss.fused_loss(output, final, loss.teacher_rows(final, objective), counted, objective)
    plain = plain_loss(output, final, counted, objective)
    assert_close(fused, plain, atol=0, rtol=1e-4)
    assert_close(*(torch.autograd.grad(y, output) for y in (fused, plain)), atol=1e-5, rtol=1e-3)
