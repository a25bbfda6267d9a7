"""`Head` and `convert --to speculators`, held to an implementation that we did not write.

The quick tests use what the package speculators 0.9.0 read and computed, as recorded. The slow ones
run the package itself, and with RECORD_SPECULATORS=1 they write the record anew.
"""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sgl_eagle3.checkpoint import SWITCHES
from sgl_eagle3.cli.main import main
from support import tiny

RECORD = Path(__file__).with_name("speculators_record.json")
TEXT = torch.tensor(tiny.prompts(20))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
HEADS = {
    "plain": {},
    **{switch: {"switches": (switch,)} for switch in SWITCHES},
    "three layers, four taps": {"layers": 3, "taps": (0, 3, 6, 7), "rms_norm_eps": 1e-2},
    "biases": dict.fromkeys(("qkv_bias", "o_bias", "mlp_bias"), True),
    "own RoPE": {"rope_theta": 50.0, "rope_scaling": YARN},
    "own embedding": {"embedding": "head"},
    "borrowed lm_head": {"lm_head": "target", "draft_vocab_size": tiny.VOCAB, "token_map": "none"},
    "window": {"sliding_window": 6},
    "window on Qwen3 layers": {"sliding_window": 6, "switches": ("qk_norm",)},
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.Target(tmp_path_factory.mktemp("target"))


@pytest.fixture(params=HEADS)
def case(request):
    return request.param


@pytest.fixture
def ours(target, tmp_path, case):
    return tiny.TrainedHead(tmp_path / "head", target, updates=0, **HEADS[case])


@pytest.fixture
def converted(ours, tmp_path):
    paths = [str(ours.target.folder), str(ours.folder), "--out", str(tmp_path / "out")]
    assert main(["convert", *paths, "--to", "speculators"]) == 0
    return tmp_path / "out"


def steps_of(ours):
    """In training, their window stays where a draft began. Ours moves on, as a server's does."""
    return 1 if ours.plan.sliding_window else 4


@torch.no_grad()
def our_logits(ours):
    """The last drafts run off the end of the text, which each side pads in its own way."""
    states, _ = ours.target.states(TEXT, ours.plan.taps)
    return ours.unroll(states, TEXT, steps_of(ours))[:, 0, : -steps_of(ours)]


def sample(logits):
    return logits[:, ::5, ::32].flatten()


def described(folder):
    """The config and the tensors' shapes. The target's path differs from run to run."""
    config = json.loads((folder / "config.json").read_text())
    del config["speculators_config"]["verifier"]["name_or_path"]
    tensors = load_file(folder / "model.safetensors")
    return {"config": config, "shapes": {name: [*each.shape] for name, each in tensors.items()}}


def test_logits_and_files_match_the_record(case, ours, converted):
    recorded = json.loads(RECORD.read_text())[case]
    logits = torch.tensor(recorded.pop("logits"))
    # Seeded weights differ in their last bits between processors, and some are then rounded to 16.
    # A wrong switch moves a logit by more than 5.
    torch.testing.assert_close(sample(our_logits(ours)), logits, atol=1e-2, rtol=0)
    assert described(converted) == recorded


@pytest.mark.slow
def test_logits_match_the_package(case, ours, converted):
    eagle3 = pytest.importorskip("speculators.models.eagle3", reason="run `make test-slow`")
    theirs = load(eagle3, converted, ours.plan)
    found = []
    theirs.lm_head.register_forward_hook(lambda _layer, _inputs, logits: found.append(logits))
    states, _ = ours.target.states(TEXT, theirs.target_layer_ids)
    steps = steps_of(ours)
    with torch.no_grad():
        theirs(states, TEXT.roll(-1, 1), document_ids=torch.zeros_like(TEXT), ttt_steps=steps)
    logits = torch.stack(found)[:, 0, :-steps]

    torch.testing.assert_close(logits, our_logits(ours), atol=1e-4, rtol=1e-4)
    if ours.plan.token_map == "d2t":
        assert (theirs.d2t + torch.arange(len(ours.ids))).tolist() == ours.ids.tolist()
    if os.environ.get("RECORD_SPECULATORS"):
        rounded = [round(logit, 4) for logit in sample(logits).tolist()]
        record(case, described(converted) | {"logits": rounded})


def record(case, entry):
    entries = json.loads(RECORD.read_text()) | {case: entry}
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in entries.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


@torch.no_grad()
def load(eagle3, out, plan):
    config = eagle3.Eagle3SpeculatorConfig.from_pretrained(out)
    config.transformer_layer_config._attn_implementation = "eager"  # its default must be compiled
    theirs = eagle3.Eagle3DraftModel.from_pretrained(out, config=config)
    # It takes from the target what it finds to be NaN, but transformers leaves a tensor that the
    # files lack uninitialized.
    if plan.embedding == "target":
        theirs.embed_tokens.weight.fill_(torch.nan)
    if plan.lm_head == "target":
        theirs.lm_head.weight.fill_(torch.nan)
    theirs.load_verifier_weights()
    return theirs
