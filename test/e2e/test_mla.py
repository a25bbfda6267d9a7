"""A head with latent attention on a DeepSeek target, through a real server."""

import pytest
import torch

from sgl_eagle3.testing.lossless import assert_first_choices
from support import eagle, mla, tiny
from support.eagle import EAGER, TREE, flags
from support.trainer import HARDWARE, Trainer, tensors_of


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return mla.target(tmp_path_factory.mktemp("deepseek"))


@pytest.fixture(scope="module")
def head(tmp_path_factory, target):
    return mla.MlaHead(tmp_path_factory.mktemp("head"), target, [2, 3, 6], (2, 3, 6))


def assert_computes(head, server, spied):
    """The head is fed transformers' states, and answers as transformers' own attention does."""
    [prompt], before = tiny.prompts(24), set(spied.glob("*.pt"))
    eagle.assert_lossless(server, head.target, [prompt], [6])
    prefill = torch.load(min(set(spied.glob("*.pt")) - before))
    states, _ = head.target.states(torch.tensor([prompt]), head.taps)
    torch.testing.assert_close(prefill["states"], states[0], atol=1e-4, rtol=1e-4)
    expected = head(torch.tensor([[prompt[0], *prefill["tokens"]]]))[:, -1]
    torch.testing.assert_close(prefill["logits"], expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("ids", "taps", "settings"),
    [
        ([1, 3, 5], (2, 4, 6), {"rope_interleave": False, "norm_before_residual": True}),
        ([2, 3, 6], (2, 3, 6), {}),
    ],
    ids=["raised by one", "as given"],
)
def test_taps_and_logits(launch, target, tmp_path, ids, taps, settings):
    head = mla.MlaHead(tmp_path / "head", target, ids, taps, updates=0, **settings)
    with launch(*flags(target, head, graphs=EAGER), env={"TEST_SPY": str(tmp_path)}) as server:
        assert_computes(head, server, tmp_path)
        assert eagle.status(server)["plan"]["taps"] == list(taps)


@pytest.mark.slow
def test_stock_sglang_computes_the_same(launch, target, head, tmp_path):
    env = {"TEST_SPY": str(tmp_path), "SGL_EAGLE3": "0"}
    with launch(*flags(target, head, graphs=EAGER), env=env) as server:
        assert_computes(head, server, tmp_path)
        assert "eagle3" not in server.info()["internal_states"][0]


@pytest.mark.both_versions
def test_launched_as_eagle_it_is_switched_and_drafts_trees_in_graphs(launch, target, head):
    more = ("--speculative-algorithm", "EAGLE", *eagle.LOOKUP, *eagle.GOVERNOR)
    with launch(*flags(target, head, TREE), *more, env=eagle.SWITCHING) as server:
        assert eagle.accept_length(eagle.assert_lossless(server, target)) > 1.2
        [prompt] = tiny.prompts(10)
        settings = {"temperature": 0, "max_new_tokens": 40, "ignore_eos": True}
        answer = server.generate(input_ids=prompt, sampling_params=settings)  # by the direct step
        assert_first_choices(target.model, prompt, answer["output_ids"])
        assert (eagle.status(server)["mode"], eagle.codes(server)[0]) == ("graph", "algorithm")


@pytest.mark.slow
def test_a_failed_capture_on_one_rank_leaves_both_drafting_eagerly(launch, target, head):
    env = {"TEST_FAULT": "extend-capture:1"}
    with launch(*flags(target, head), "--tp-size", 2, env=env) as server:
        assert eagle.accept_length(eagle.assert_lossless(server, target)) > 1.2
        assert eagle.status(server)["graphs"] == {"draft": True, "extend": False}
        assert "capture-failed" in eagle.codes(server)


def test_a_wrong_width_that_the_check_cannot_see_is_caught_before_capture(
    launch, target, head, tmp_path
):
    narrow = tiny.edited_copy(
        head.folder, tmp_path / "head", lambda c: c | {"target_hidden_size": 48}
    )
    with launch(*flags(target, narrow), "--speculative-draft-load-format", "dummy") as server:
        eagle.assert_lossless(server, target)
        assert eagle.status(server)["mode"] == "plain"
        assert "fc.weight takes 144 inputs, and the target gives 192" in server.log


@pytest.mark.slow
@pytest.mark.both_versions
def test_weights_sent_one_by_one_reach_the_graphs(launch, target, head):
    """SGLang fuses two of them, and derives others from a third."""

    def spoil(tensors):
        return {name: 9 * t.flip(0) if "self_attn" in name else t for name, t in tensors.items()}

    def drafts(server):
        return [eagle.histogram(answer) for answer in eagle.assert_lossless(server, target)]

    sound = {name: t for name, t in tensors_of(head).items() if "self_attn" in name}
    with launch(
        *flags(target, head), *eagle.ADMIN, "--disable-radix-cache", env=HARDWARE
    ) as server:
        trainer, before = Trainer(server), drafts(server)
        derived_from = {name: tensor for name, tensor in sound.items() if "kv_b_proj" in name}
        assert trainer.by_tensor(spoil(derived_from), selector="draft")["success"]
        assert drafts(server) != before
        assert trainer.by_tensor(spoil(sound), selector="draft")["success"]
        for name, tensor in sound.items():
            assert trainer.by_tensor({name: tensor}, selector="draft")["success"]
        assert drafts(server) == before
        broken = {name: tensor * torch.nan for name, tensor in sound.items()}
        assert not trainer.by_tensor(broken, selector="draft")["success"]
        assert drafts(server) == before
