"""Each fast path against its plain reference."""

import os
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from sgl_eagle3.model import attention
from sgl_eagle3.train import loss
from support.plain_loss import plain_loss

KERNEL_AGAINST_TORCH = """
import torch
from sgl_eagle3.train.softmax_kernel import softmax_in_place

torch.manual_seed(0)
for columns in (1, 100, 4096, 9001):
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 1e-2)):
        logits = (40 * torch.randn(3, columns) - 300).to(dtype)
        shares, exact = logits.clone(), logits.float()
        torch.testing.assert_close(softmax_in_place(shares), exact.logsumexp(-1))
        torch.testing.assert_close(shares.float(), exact.softmax(-1), atol=tolerance, rtol=1e-4)
"""


@pytest.mark.parametrize(("width", "state_loss"), [(16, True), (8, False)])
def test_the_fused_loss_is_the_plain_one_in_value_and_gradient(width, state_loss, monkeypatch):
    monkeypatch.setattr(loss, "logits_at_once", lambda _: 7 * 50)
    torch.manual_seed(0)
    weights = torch.rand(16) if state_loss else None
    objective = loss.Objective(torch.randn(50, width), torch.randn(50, 16), 0.3, weights)
    output, final = torch.randn(23, width, requires_grad=True), torch.randn(23, 16)
    counted = torch.rand(23) * (torch.rand(23) > 0.3)
    fused = loss.fused_loss(output, final, loss.teacher_rows(final, objective), counted, objective)
    plain = plain_loss(output, final, counted, objective)
    assert_close(fused, plain)
    assert_close(
        *(torch.autograd.grad(3 * y, output) for y in (fused, plain)), atol=1e-4, rtol=1e-4
    )


def test_the_triton_softmax_is_torchs():
    command, env = [sys.executable, "-c", KERNEL_AGAINST_TORCH], {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("reach", [None, 6, 1])
@pytest.mark.parametrize("queries", [23, 10])
def test_attention_in_blocks_is_dense_attention_in_value_and_gradient(queries, reach, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 4)
    monkeypatch.setattr(attention, "WHOLE_LENGTH", 8)
    torch.manual_seed(0)
    shapes = (queries, 2, 3, 8), (23, 2, 8), (23, 2, 8)
    q, k, v = inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    age = torch.arange(23)[-queries:, None] - torch.arange(23)
    visible = ((age >= 0) & (age < (reach or 23)))[:, None, None]
    scores = torch.einsum("qhgd,khd->qhgk", q, k).where(visible, -torch.inf)
    dense = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), v), scores.logsumexp(-1, True)

    parts = attention.attend_in_blocks(q, k, v, reach)
    blocks = [torch.cat(part) for part in zip(*parts, strict=True)]
    assert len(parts) > 2
    assert_close(blocks, list(dense))
    probes = [torch.randn_like(y) for y in dense]
    gradients = [torch.autograd.grad(ys, inputs, probes) for ys in (blocks, dense)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
