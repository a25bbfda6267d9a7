"""Peak memory of the loss, forward and backward, above its inputs and their gradients.

At GPT-OSS's shape; and, if the package speculators is installed, beside its loss at a smaller one.
"""

import argparse
from dataclasses import asdict, dataclass
from importlib.util import find_spec

import torch
from machine import DEVICE, GIB, in_new_process, peak_growth, save

from sgl_eagle3.devices import matmul_dtype
from sgl_eagle3.train.loss import Objective, fused_loss, teacher_rows


@dataclass(frozen=True)
class Shape:
    tokens: int
    hidden: int
    target_vocabulary: int = 201_088
    draft_vocabulary: int = 32_000
    steps: int = 7


GPT_OSS, SMALLER = Shape(tokens=8192, hidden=2880), Shape(tokens=2048, hidden=256)
TINY = Shape(tokens=256, hidden=32, target_vocabulary=16_384, draft_vocabulary=8192, steps=2)


def ours(outputs, final, lm_head, ids):
    dtype = matmul_dtype(DEVICE)
    weights = final.new_ones(final.shape[1], dtype=torch.float32)
    objective = Objective(lm_head[ids].to(dtype), lm_head[ids].to(dtype), 0.5, weights)
    rows, counted = teacher_rows(final, objective), weights.new_ones(len(final))
    return sum(fused_loss(output, final, rows, counted, objective) for output in outputs)


def speculators(outputs, final, lm_head, ids):
    from speculators.losses.eager import kl_div_loss
    from speculators.models.eagle3.metrics import compute_metrics

    rows, divergence = lm_head[ids].to(matmul_dtype(DEVICE)), {"kl_div": (kl_div_loss, 1.0)}
    targets = final.to(rows.dtype)[None] @ rows.T
    logits = (output.to(rows.dtype)[None] @ rows.T for output in outputs)
    return sum(
        compute_metrics(each, targets, None, None, step, 1.0, divergence)[0]
        for step, each in enumerate(logits)
    )


def measure(loss, shape: Shape) -> float:
    torch.set_default_device(DEVICE)
    torch.set_flush_denormal(True)

    def forward_and_backward(tokens: int, steps: int) -> int:
        outputs = [torch.randn(tokens, shape.hidden, requires_grad=True) for _ in range(steps)]
        final = torch.randn(tokens, shape.hidden).bfloat16()
        peak = peak_growth(lambda: loss(outputs, final, lm_head, ids).backward())
        return peak - sum(output.grad.nbytes for output in outputs)

    lm_head = torch.empty(shape.target_vocabulary, shape.hidden, dtype=torch.bfloat16)
    lm_head.uniform_(-0.02, 0.02)
    ids = torch.randperm(shape.target_vocabulary)[: shape.draft_vocabulary].sort().values
    forward_and_backward(4, 1)  # imports and thread pools are not the loss's
    return forward_and_backward(shape.tokens, shape.steps) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a rehearsal, in seconds")
    large, smaller = (TINY, TINY) if parser.parse_args().small else (GPT_OSS, SMALLER)
    beside = [(ours, smaller), (speculators, smaller)] if find_spec("speculators") else []
    rows = []
    for loss, shape in [*beside, (ours, large)]:
        gib = round(in_new_process(measure, loss, shape), 3)
        rows.append({"loss": loss.__name__, **asdict(shape), "gib": gib})
        print(rows[-1], flush=True)
    save("loss_memory", {"dtype": str(matmul_dtype(DEVICE)), "peaks": rows})


if __name__ == "__main__":
    main()
