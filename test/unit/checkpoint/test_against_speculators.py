"""`Head` and `convert --to speculators`, held to an implementation that we did not write."""

import pytest
import torch

from sgl_eagle3.checkpoint import SWITCHES
from sgl_eagle3.cli.main import main
from support import tiny

eagle3 = pytest.importorskip(
    "speculators.models.eagle3", reason="needs the optional package speculators (0.9.0)"
)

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


@pytest.mark.parametrize("changes", HEADS.values(), ids=HEADS)
@torch.no_grad()
def test_logits_match_over_unrolled_steps(target, tmp_path, changes):
    ours, out = tiny.TrainedHead(tmp_path / "head", target, updates=0, **changes), tmp_path / "out"
    paths = [str(target.folder), str(ours.folder), "--out", str(out)]
    assert main(["convert", *paths, "--to", "speculators"]) == 0
    config = eagle3.Eagle3SpeculatorConfig.from_pretrained(out)
    config.transformer_layer_config._attn_implementation = "eager"  # its default must be compiled
    theirs = eagle3.Eagle3DraftModel.from_pretrained(out, config=config)
    # It takes from the target what it finds to be NaN, but transformers leaves a tensor that the
    # files lack uninitialized.
    if ours.plan.embedding == "target":
        theirs.embed_tokens.weight.fill_(torch.nan)
    if ours.plan.lm_head == "target":
        theirs.lm_head.weight.fill_(torch.nan)
    theirs.load_verifier_weights()

    # In training, its window stays where a draft began. Ours moves on, as a server's does.
    steps = 1 if ours.plan.sliding_window else 4
    text = torch.tensor(tiny.prompts(20))
    expected = ours.unroll(target.states(text, ours.plan.taps)[0], text, steps)
    found = []
    theirs.lm_head.register_forward_hook(lambda _layer, _inputs, logits: found.append(logits))
    states, _ = target.states(text, theirs.target_layer_ids)
    theirs(states, text.roll(-1, 1), document_ids=torch.zeros_like(text), ttt_steps=steps)

    # The last drafts run off the end of the text, which each side pads in its own way.
    torch.testing.assert_close(
        torch.stack(found)[:, :, :-steps], expected[:, :, :-steps], atol=1e-4, rtol=1e-4
    )
    if ours.plan.token_map == "d2t":
        assert (theirs.d2t + torch.arange(len(ours.ids))).tolist() == ours.ids.tolist()
