"""The server computes the head that the Plan describes, on the states that transformers gives."""

import pytest
import torch

from sgl_eagle3.checkpoint import SWITCHES
from support import eagle, tiny
from support.eagle import EAGER, flags

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
FULL_VOCABULARY = {"draft_vocab_size": tiny.VOCAB, "token_map": "none"}
HEADS = {
    **{switch: ("llama", {"switches": (switch,)}) for switch in SWITCHES},
    "two layers, own embedding": ("llama", {"layers": 2, "embedding": "head"}),
    "biases": ("llama", dict.fromkeys(("fc_bias", "qkv_bias", "o_bias", "mlp_bias"), True)),
    "own RoPE and window": (
        "llama",
        {"rope_theta": 50.0, "rope_scaling": YARN, "sliding_window": 6},
    ),
    "one tap, borrowed lm_head": ("llama", {"taps": (5,), "lm_head": "target", **FULL_VOCABULARY}),
    "no taps": ("llama", {"taps": ()}),
    "llama": ("llama", {"taps": (0, 3, 6, tiny.LAYERS), "max_positions": 16}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"taps": (1, 4, tiny.LAYERS)}),
    "qwen3_moe": ("qwen3_moe", {"taps": (0, 5, tiny.LAYERS)}),
    "gpt_oss": ("gpt_oss", {"taps": (0, 4, tiny.LAYERS)}),
    "gemma3": ("gemma3_text", {"taps": (0, 4, tiny.LAYERS)}),
    "gemma4": ("gemma4_text", {"taps": (0, 4, tiny.LAYERS)}),
    "deepseek_v3": ("deepseek_v3", {"taps": (1, 4, tiny.LAYERS)}),
    "glm4_moe": ("glm4_moe", {"taps": (1, 4, tiny.LAYERS)}),
}
# One test below has all switches on at once.
IN_THE_GATE = (
    "biases",
    "own RoPE and window",
    "one tap, borrowed lm_head",
    "qwen3_moe",
    "gpt_oss",
    "gemma3",
)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        pytest.param(*case, id=name, marks=() if name in IN_THE_GATE else pytest.mark.slow)
        for name, case in HEADS.items()
    ],
)
def test_taps_and_logits(launch, target_of, tmp_path, family, changes):
    target, [prompt] = target_of(family), tiny.prompts(24)
    head = tiny.TrainedHead(tmp_path / "head", target, updates=0, **changes)
    with launch(*flags(target, head, graphs=EAGER), env={"TEST_SPY": str(tmp_path)}) as server:
        warm_up = set(tmp_path.glob("*.pt"))
        eagle.assert_lossless(server, target, [prompt], [6])
        assert eagle.status(server)["plan"]["taps"] == list(head.plan.taps)
    forwards = [torch.load(path) for path in sorted(set(tmp_path.glob("*.pt")) - warm_up)[:3]]

    states, _ = target.states(torch.tensor([prompt]), head.plan.taps)
    torch.testing.assert_close(forwards[0]["states"], states[0], atol=1e-4, rtol=1e-4)
    text = torch.cat([torch.tensor(prompt[:1]), *(step["tokens"] for step in forwards)])[None]
    expected = head.unroll(target.states(text, head.plan.taps)[0], text, 3)[:, 0, len(prompt) - 1]
    found = torch.cat([step["logits"] for step in forwards])
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_graphs_accept_exactly_what_the_plain_pytorch_head_would(launch, target, head_of):
    head = head_of("llama", switches=SWITCHES, layers=2, taps=(1, 4, tiny.LAYERS))
    with launch(*flags(target, head)) as server:
        eagle.assert_drafts_as(head, server)


def test_an_eagle3_head_launched_as_eagle_is_switched(launch, target, head):
    with launch(*flags(target, head), "--speculative-algorithm", "EAGLE") as server:
        assert eagle.accept_length(eagle.assert_lossless(server, target)) > 1.2
        assert server.info()["speculative_algorithm"] == "EAGLE3"


def test_a_wrong_d2t_is_rebuilt_from_t2d(launch, target, head, tmp_path):
    def spoil(tensors):
        return tensors | {"d2t": torch.arange(len(tensors["d2t"]))}

    spoiled = tiny.edited_copy(head.folder, tmp_path / "head", tensors=spoil)
    with launch(*flags(target, spoiled)) as server:
        assert eagle.accept_length(eagle.assert_lossless(server, target)) > 1.2
        assert eagle.status(server)["plan"]["token_map"] == "t2d"
