"""Trains a small head with the recipe, and again with each of its main choices undone.

Every run sees as many answer tokens, once, and drafts one step. The figure is the acceptance at
the first position on held-out answers. Writes results/recipe.json, and resumes from it.
"""

import argparse
import itertools
import json
import math
from dataclasses import replace
from pathlib import Path

import torch
from machine import DEVICE, RESULTS, save

from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import TARGET
from sgl_eagle3.cli.numbers import positive
from sgl_eagle3.model.loading import TargetWeights
from sgl_eagle3.prompts import read_prompts
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.samples import answer_tokens, passes
from sgl_eagle3.teacher.chat import Chat
from sgl_eagle3.train.corpus import hold_out, read_usable
from sgl_eagle3.train.design import plan_new_head
from sgl_eagle3.train.fit import Learner, fit
from sgl_eagle3.train.recipe import Recipe
from sgl_eagle3.train.student import Student, channel_sizes, new_drafter

RECIPE = Recipe(steps=1, epochs=1)
DRAFT_VOCABULARY = 4096
CHANGES = {
    "the recipe": {},
    "no pointing loss": {"pointing_loss": 0},
    "no state loss": {"state_loss": 0},
    "PyTorch's initialisation": {"silent_start": False, "copying_start": False},
    "AdamW at 2e-3": {"muon": False, "learning_rate": 2e-3},
}


def trained(folder, samples, recipe, adjust=lambda drafter, sizes: None, **plan_changes):
    """`adjust` may change the first weights."""
    torch.manual_seed(0)
    plan = replace(plan_new_head(folder, DRAFT_VOCABULARY, None), **plan_changes)
    target, sizes = TargetWeights.load(folder), channel_sizes(samples)
    drafter = new_drafter(plan, target, samples, sizes, recipe)
    adjust(drafter, sizes)
    learner = Learner(Student(drafter, target, sizes, recipe, DEVICE), TrainGroup(device=DEVICE))
    fit(learner, samples, seconds=math.inf, checkpoint=None, report=lambda _: None)
    return drafter


def acceptance(folder, samples, held_out, recipe) -> float:
    drafter = trained(folder, samples, recipe)
    right = [n for some in passes(held_out) for text in drafter.accepted(some, 1) for n in text]
    return sum(right) / len(right)


def first_tokens(samples, tokens):
    totals = itertools.accumulate(len(sample.answer) for sample in samples)
    return [sample for sample, total in zip(samples, totals, strict=True) if total <= tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path, nargs="+", help="features-* files that `train` left")
    parser.add_argument("--one-source", required=True, help="one of that run's prompt files")
    parser.add_argument("--tokens", type=positive, default=30_000, help="answer tokens in a run")
    parser.add_argument("--target", default=TARGET)
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    folder = local_folder(args.target)
    samples, held_out = hold_out(read_usable(args.shards))
    one_source = set(map(tuple, map(Chat(folder).prompt, read_prompts(args.one_source))))
    unmixed = [sample for sample in samples if tuple(sample.prompt) in one_source]
    runs = {name: (samples, replace(RECIPE, **changes)) for name, changes in CHANGES.items()}
    runs[f"only {Path(args.one_source).stem}"] = (unmixed, RECIPE)

    sizes = {"answer_tokens": args.tokens, "held_out_tokens": answer_tokens(held_out)}
    earlier = RESULTS / "recipe.json"
    saved = json.loads(earlier.read_text()) if earlier.exists() else {}
    found = saved["acceptance"] if sizes.items() <= saved.items() else {}
    for name, (texts, recipe) in runs.items():
        if name not in found:
            texts = first_tokens(texts, args.tokens)
            found[name] = round(acceptance(folder, texts, held_out, recipe), 4)
            save("recipe", {**sizes, "acceptance": found})
        print(f"{found[name]:.3f}  {name}", flush=True)


if __name__ == "__main__":
    main()
