"""Spoils heads, lets `probe` cure them, and has a real server judge the cure.

Writes results/probe.json, and resumes from it.
"""

import argparse
import contextlib
import itertools
import json
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from acceptance import HEAD_ALONE
from machine import DEVICE, RESULTS, save
from random_head import write_random_head
from safetensors.torch import load_file

from sgl_eagle3.bench.contenders import Lineup, started
from sgl_eagle3.bench.figures import accept_length
from sgl_eagle3.check import Tree
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.checkpoint.export import write_head
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.model.loading import TargetWeights
from sgl_eagle3.probe.diagnosis import diagnose
from sgl_eagle3.probe.run import recorded_texts
from sgl_eagle3.probe.scoring import Score, Scorer
from sgl_eagle3.probe.subject import Subject
from sgl_eagle3.probe.texts import MAX_NEW_TOKENS, usable_prompts
from sgl_eagle3.prompts import builtin_prompts, read_prompts
from sgl_eagle3.ranks import TrainGroup
from sgl_eagle3.servers.fork_server import quickest_spawn
from sgl_eagle3.servers.server import wait_until_ready
from sgl_eagle3.teacher.chat import Chat
from sgl_eagle3.teacher.in_transformers import TransformersTeacher
from sgl_eagle3.train.design import plan_new_head
from sgl_eagle3.train.fit import Learner, fit
from sgl_eagle3.train.recipe import Recipe
from sgl_eagle3.train.student import Student, channel_sizes, new_drafter

STEPS, SEEDS = 3, 20
# Faults of one kind exclude each other.
FAULTS = {
    "taps": ("taps off by one", "taps far off"),
    "rope": ("RoPE base",),
    "residual": ("norm_before_residual",),
    "output": ("norm_output",),
    "embedding": ("untrained embedding", "replaced embedding"),
}
OTHER = {
    "taps": (6, 11, 22),
    "switches": ("norm_before_residual", "norm_output"),
    "rope_theta": 1e6,
}


def spoil(fault: str, plan, tensors: dict, embedding: torch.Tensor):
    """Returns the Plan to declare, and may change `tensors`."""
    if fault == "taps off by one":
        return replace(plan, taps=tuple(tap + 1 for tap in plan.taps))
    if fault == "taps far off":
        return replace(plan, taps=(9, 20, 23))
    if fault == "RoPE base":
        return replace(plan, rope_theta=1e4)
    if fault == "untrained embedding":
        tensors["embed_tokens.weight"] = 0.02 * torch.randn_like(embedding)
        return replace(plan, embedding="head")
    if fault == "replaced embedding":  # the same head, on an embedding with its channels shuffled
        order = torch.randperm(plan.hidden_size)
        tensors["embed_tokens.weight"] = embedding[:, order]
        for name in ("input_layernorm", *(f"self_attn.{part}_proj" for part in "qkv")):
            weight = tensors[f"layers.0.{name}.weight"]
            weight[..., : len(order)] = weight[..., order]
        return plan
    return replace(plan, switches=(*plan.switches, fault))


def write_declared(plan, tensors: dict, folder: Path) -> Path:
    """A stored embedding is kept, whatever the Plan says of it."""
    stored = "head" if "embed_tokens.weight" in tensors else "target"
    write_head(replace(plan, embedding=stored), tensors, folder)
    config = json.loads((folder / "config.json").read_text())
    config["eagle_config"]["embedding"] = plan.embedding
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def train_other(target: Path, prompt_file: str, folder: Path) -> Path:
    """A small head with none of the usual settings."""
    plan, chat = replace(plan_new_head(target, 4096, None), **OTHER), Chat(target)
    prompts = list(itertools.islice(usable_prompts(chat, read_prompts(prompt_file), 64), 256))
    teacher = TransformersTeacher(target, plan.taps, chat.stops, DEVICE)
    samples = [s for s in teacher.answer(prompts, MAX_NEW_TOKENS) if len(s.answer) > 1]
    weights, sizes, recipe = TargetWeights.load(target), channel_sizes(samples), Recipe(epochs=3)
    student = Student(
        new_drafter(plan, weights, samples, sizes, recipe), weights, sizes, recipe, DEVICE
    )
    learner, checkpoint = Learner(student, TrainGroup(device=DEVICE)), folder.with_suffix(".pt")
    fit(learner, samples, seconds=math.inf, checkpoint=checkpoint, report=lambda _: None)
    write_head(plan, student.finished().tensors(), folder)
    return folder


def whole_command() -> dict:
    start = time.perf_counter()
    command = [sys.executable, "-m", "sgl_eagle3", "probe", TARGET, str(HEAD), "--json"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    return {"seconds": round(time.perf_counter() - start), "peak_gib": round(peak, 2)}


class Remembering(Scorer):
    """The seeds deal out the same texts, so each text is scored once under each reading."""

    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._known = scorer, {}

    def score(self, reading, texts, steps, scrambled=False):
        return Score(
            torch.cat([s.values for s in self._each("score", reading, texts, steps, scrambled)])
        )

    def rounds(self, reading, texts, steps):
        return list(itertools.chain(*self._each("rounds", reading, texts, steps)))

    def _each(self, method, reading, texts, *options):
        for text in texts:
            if (key := (method, reading, id(text), *options)) not in self._known:
                self._known[key] = getattr(self._scorer, method)(reading, [text], *options)
            yield self._known[key]


class Cases:
    def __init__(self, target: Path, scratch: Path, running: contextlib.ExitStack) -> None:
        self.target, self.scratch, self.sound = target, scratch, Subject.read(target, HEAD)
        recording = recorded_texts(self.sound, builtin_prompts(), "transformers", (), DEVICE, 0)
        self.texts = running.enter_context(recording)
        self._spawn = running.enter_context(quickest_spawn())
        self._served: dict[int, float] = {}
        self._sound_scorer = Remembering(self.sound.scorer(DEVICE))

    def served(self, head: Path) -> float:
        """The accept length on the probe's prompts. Equal heads share one launch."""
        key = hash(
            tuple((head / name).read_bytes() for name in ("config.json", "model.safetensors"))
        )
        if key not in self._served:
            chain = Lineup.of(str(self.target), str(head), HEAD_ALONE).ours
            with started([chain.with_tree(Tree(STEPS, 1, STEPS + 1))], self._spawn) as [server]:
                wait_until_ready(server)
                prompts = [text.tokens[: text.prompt_length].tolist() for text in self.texts]
                answers = server.complete(prompts, MAX_NEW_TOKENS)
            self._served[key] = accept_length(answers)
        return self._served[key]

    def cure(self, head: Path, sound: Path) -> dict:
        subject = Subject.read(self.target, head)
        found = diagnose(subject, subject.scorer(DEVICE), self.texts, STEPS)
        result = {"verdict": found.verdict, "changes": {c.setting: c.best for c in found.changes}}
        result |= {
            "declared": found.accept_length["declared"],
            "predicted": found.accept_length["best"],
        }
        if found.verdict != "unrelated":
            subject.write(found.reading, cured := head.with_name(f"{head.name} cured"))
            result |= {"served": self.served(cured), "served_unspoiled": self.served(sound)}
        return result

    def spoiled(self, *faults: str) -> dict:
        torch.manual_seed(0)
        plan, tensors = self.sound.plan, load_file(HEAD / "model.safetensors")
        for fault in faults:
            plan = spoil(fault, plan, tensors, TargetWeights.load(self.target).embedding)
        return self.cure(write_declared(plan, tensors, self.scratch / " and ".join(faults)), HEAD)

    def other(self, prompt_file: str) -> dict:
        sound = train_other(self.target, prompt_file, self.scratch / "other")
        plan, tensors = (
            plan_new_head(self.target, 4096, None),
            load_file(sound / "model.safetensors"),
        )
        return self.cure(write_declared(plan, tensors, self.scratch / "as the defaults"), sound)

    def random(self) -> dict:
        return self.cure(write_random_head(self.scratch / "random"), HEAD)

    def unspoiled(self, seed: int) -> str:
        texts = random.Random(seed).sample(self.texts, len(self.texts))
        return diagnose(self.sound, self._sound_scorer, texts, STEPS).verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a prompt file, to train a second head on")
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    earlier = RESULTS / "probe.json"
    done = json.loads(earlier.read_text())["cases"] if earlier.exists() else {}
    done["whole command"] = done.get("whole command") or whole_command()
    kinds = itertools.combinations(FAULTS.values(), 2)
    # Each pair of kinds once, with the faults of a kind taking turns.
    pairs = [(a[n % len(a)], b[n // 2 % len(b)]) for n, (a, b) in enumerate(kinds)]
    singles = [(fault,) for kind in FAULTS.values() for fault in kind]
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        cases = Cases(local_folder(TARGET), Path(scratch), running)
        jobs = {" and ".join(f): partial(cases.spoiled, *f) for f in singles + pairs}
        jobs |= {"other settings": partial(cases.other, args.prompts), "random": cases.random}
        jobs |= {f"unspoiled, seed {n}": partial(cases.unspoiled, n) for n in range(SEEDS)}
        for name, job in jobs.items():
            done[name] = done.get(name) or job()
            save("probe", {"cases": done})
            print(f"{name}: {done[name]}", flush=True)


if __name__ == "__main__":
    main()
