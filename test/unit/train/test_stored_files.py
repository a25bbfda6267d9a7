"""What the first release stored, in version_1/, opens whole and is found under the same name."""

from pathlib import Path

import torch

from sgl_eagle3.train.storage import read_checkpoint, read_manifest, read_shard
from sgl_eagle3.train.workspace import digest
from support import tiny

STORED = Path(__file__).parent / "version_1"


def test_features_and_held_out_answers():
    [kept], [held_out] = (read_shard(path) for path in sorted(STORED.glob("*.safetensors")))
    assert (kept.prompt, kept.answer.tolist()) == ([5], [6, 7])
    assert kept.states.tolist() == [[0.5, 1], [2, 4]]
    assert held_out.tokens.equal(kept.tokens) and held_out.states is None
    assert read_manifest(STORED / "answers-0.json") == 1


def test_a_training_checkpoint():
    saved = read_checkpoint(STORED / "fit-0.pt")
    assert (saved["update"], saved["taken"], saved["done"]) == (3, 12, 0.25)
    assert saved["states"][0]["weight"].equal(torch.ones(2))


def test_a_plan_still_names_the_same_checkpoint():
    assert digest(tiny.PLAN) == "0aa251817a09"
