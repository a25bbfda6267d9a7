"""Trains small heads with and without EAGLE 3.1's norms. Writes results/norms.json.

Each sees the same answers once, and drafts chains of 3 for the same held-out ones.
"""

import argparse
import itertools
import math
from dataclasses import replace
from pathlib import Path

import torch
from machine import DEVICE, save

from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import TARGET
from sgl_eagle3.cli.numbers import positive
from sgl_eagle3.devices import TrainGroup
from sgl_eagle3.model.acceptance import accept_length, rounds
from sgl_eagle3.model.drafter import TargetWeights
from sgl_eagle3.samples import answer_tokens
from sgl_eagle3.train.corpus import hold_out, read_usable
from sgl_eagle3.train.design import plan_new_head
from sgl_eagle3.train.fit import Learner, fit
from sgl_eagle3.train.settings import Recipe
from sgl_eagle3.train.student import Student, channel_sizes, new_drafter

RECIPE = Recipe(epochs=1)
SWITCHES = [(), ("norm_output",), ("fc_norm", "norm_output")]
LONG_TOKENS = 1000
DRAFT_VOCABULARY = 4096


def start_fc_norms(drafter, sizes):
    """The norms' weights, and not fc's, bring each channel to size one."""
    head, plan = drafter.head, drafter.head.plan
    if "fc_norm" in plan.switches:
        head.fc.weight.data *= sizes[: plan.fc_in]
        for norm, tap in zip(head.fc_norm, sizes.split(plan.hidden_size), strict=False):
            norm.weight.data.copy_(tap.square().mean().sqrt() / tap)


def trained(folder, samples, switches):
    torch.manual_seed(0)
    plan = replace(
        plan_new_head(folder, DRAFT_VOCABULARY, None), switches=switches, draft_window=512
    )
    target, sizes = TargetWeights.load(folder), channel_sizes(samples)
    drafter = new_drafter(plan, target, samples, sizes, RECIPE)
    start_fc_norms(drafter, sizes)
    learner = Learner(Student(drafter, target, sizes, RECIPE, DEVICE), TrainGroup(device=DEVICE))
    fit(learner, samples, seconds=math.inf, checkpoint=None, report=lambda _: None)
    return drafter


def first_tokens(samples, tokens):
    totals = itertools.accumulate(len(sample.answer) for sample in samples)
    return [sample for sample, total in zip(samples, totals, strict=True) if total <= tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path, nargs="+", help="features-* files that `train` left")
    parser.add_argument("--tokens", type=positive, default=50_000, help="answer tokens in a run")
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    texts = read_usable(args.shards)
    samples, short = hold_out([text for text in texts if len(text.tokens) < LONG_TOKENS])
    held_out = {"short": short, "long": [text for text in texts if len(text.tokens) >= LONG_TOKENS]}
    folder, samples, lengths = local_folder(TARGET), first_tokens(samples, args.tokens), {}
    for switches in SWITCHES:
        drafter = trained(folder, samples, switches)
        lengths[" and ".join(switches) or "neither"] = {
            kind: round(accept_length([*itertools.chain(*rounds(drafter, some, RECIPE.steps))]), 3)
            for kind, some in held_out.items()
        }
        print(lengths, flush=True)
    sizes = {kind: answer_tokens(some) for kind, some in held_out.items()}
    save("norms", {"answer_tokens": args.tokens, "held_out": sizes, "accept_length": lengths})


if __name__ == "__main__":
    main()
