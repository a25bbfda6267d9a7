"""Peak memory of one whole update of a narrow head, by the text's length, beside the estimate."""

import argparse

import torch
from machine import DEVICE, in_new_process, peak_growth, save

from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.devices import matmul_dtype
from sgl_eagle3.model.drafter import TargetWeights
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import Sample
from sgl_eagle3.train import estimate
from sgl_eagle3.train.fit import Learner
from sgl_eagle3.train.settings import Recipe
from sgl_eagle3.train.student import Student, channel_sizes, new_drafter

LENGTHS, STEPS = (1024, 2048, 4096, 8192, 16384), 3
PLAN = Plan(
    hidden_size=256,
    intermediate_size=1024,
    heads=4,
    kv_heads=2,
    head_dim=32,
    vocab_size=8192,
    draft_vocab_size=2048,
    token_map="d2t",
    target_hidden_size=256,
    target_layers=8,
    taps=(2, 4, 5),
    max_positions=max(LENGTHS),
)


def text(length: int) -> Sample:
    states = torch.randn(length - 1, PLAN.fc_in + PLAN.target_hidden_size, dtype=torch.bfloat16)
    return Sample(torch.randint(PLAN.vocab_size, (length,)), states, prompt_length=8)


def measure(length: int) -> int:
    embedding = torch.randn(PLAN.vocab_size, PLAN.hidden_size, dtype=torch.bfloat16) / 16
    target, recipe, short = TargetWeights(embedding, embedding), Recipe(STEPS), [text(32)]
    sizes = channel_sizes(short)
    drafter = new_drafter(PLAN, target, short, sizes, recipe)
    learner = Learner(Student(drafter, target, sizes, recipe, DEVICE), TrainGroup(device=DEVICE))

    def update(length: int) -> None:
        learner.backward([text(length)], STEPS)
        learner.update(recipe.learning_rate)

    update(600)  # imports, thread pools and the optimizer's state
    return peak_growth(lambda: update(length))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="only the shortest text")
    rows = []
    for length in LENGTHS[:1] if parser.parse_args().small else LENGTHS:
        measured = in_new_process(measure, length)
        estimated = estimate.step_bytes(PLAN, length, length, STEPS, DEVICE)
        rows.append({"length": length, "mib": measured >> 20, "estimated_mib": estimated >> 20})
        print(rows[-1], flush=True)
    save("step_memory", {"dtype": str(matmul_dtype(DEVICE)), "steps": STEPS, "peaks": rows})


if __name__ == "__main__":
    main()
