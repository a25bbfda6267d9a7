"""An RL loop against a real server: the target changes, and the head only when it is meant to."""

import collections
from types import SimpleNamespace

import pytest
import torch

from sgl_eagle3.findings import Refusal
from sgl_eagle3.servers.connection import AdminClient
from support import dialects, eagle, tiny
from support.eagle import ADMIN, GOVERNOR, LOOKUP, SWITCHING, TREE, assert_lossless, flags
from support.trainer import HARDWARE, Trainer, tensors_of

pytestmark = pytest.mark.both_versions

BORROWED = ("embed_tokens.weight", "lm_head.weight")
SAVER = "--enable-memory-saver"
UPDATES = {
    "disk": Trainer.by_disk,
    "ipc": Trainer.by_ipc,
    "tensor": lambda trainer, model: trainer.by_tensor(tensors_of(model)),
    "bucket": lambda trainer, model: trainer.by_bucket(tensors_of(model)),
    "group": lambda trainer, model: trainer.by_group(tensors_of(model)),
}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return tiny.Target(tmp_path_factory.mktemp("other"), seed=5)


@pytest.fixture(scope="module")
def shared(launch, target, head, tmp_path_factory):
    recording = ("--eagle3-record", tmp_path_factory.mktemp("record"))
    with launch(*flags(target, head), *ADMIN, *recording, SAVER, env=HARDWARE) as server:
        yield Trainer(server)


@pytest.fixture
def trainer(shared, target, head):
    """Of a server that has its first weights again afterwards."""
    yield shared
    assert shared.by_disk(target)["success"]
    assert shared.by_tensor(tensors_of(head), selector="draft")["success"]


def own_checksums(trainer, borrowed=BORROWED[:1]):
    return [
        {name: value for name, value in rank.items() if not name.endswith(borrowed)}
        for rank in trainer.checksums("draft")
    ]


def assert_drafts_as(server, target, head):
    """Each round accepts what the plain PyTorch head would."""
    [prompt] = tiny.prompts(10)
    [longer] = assert_lossless(server, target, [prompt], [48])
    rounds = head.chain_rounds(prompt, longer["output_ids"], steps=3)
    [answer] = eagle.greedy(server, [prompt], [1 + len(rounds) + sum(rounds)])
    histogram = answer["meta_info"]["spec_correct_drafts_histogram"]
    assert {n: count for n, count in enumerate(histogram) if count} == collections.Counter(rounds)
    assert sum(rounds) > len(rounds) / 2


def assert_refused(reply, *words):
    assert not reply["success"]
    assert all(word in reply["message"] for word in (*words, "remedy")), reply["message"]


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_the_targets_weights_reach_only_the_target(trainer, other, update):
    def reported():
        return admin.replicas_for_admin()[0]["target"]

    before, admin = own_checksums(trainer), AdminClient(trainer.server.url, ADMIN[1])
    earlier = reported()
    assert earlier["is_on_disk"] and admin.hidden_states([[1, 2]])
    assert update(trainer, other)["success"]
    assert reported()["updates"] > earlier["updates"]
    if update is Trainer.by_disk:
        assert reported()["is_on_disk"] and reported()["path"] == str(other.folder)
    else:  # `learn` would take the lm_head from the old files
        assert not reported()["is_on_disk"]
        with pytest.raises(Refusal, match="stale lm_head"):
            admin.hidden_states([[1, 2]])
    assert_lossless(trainer.server, other, lengths=(8, 3, 5))
    assert own_checksums(trainer) == before
    [both] = trainer.checksums("all")
    assert both["draft.model.embed_tokens.weight"] == both["model.embed_tokens.weight"]


@pytest.mark.parametrize("send", [Trainer.by_bucket, Trainer.by_group], ids=["bucket", "group"])
def test_the_heads_weights_and_token_map_reach_only_the_head(trainer, target, head, send):
    before, tensors = trainer.checksums("target"), tensors_of(head)
    ids = head.ids.flip(0)
    reordered = {"lm_head.weight": tensors["lm_head.weight"].flip(0)}
    assert send(trainer, reordered, selector="draft")["success"]
    assert eagle.accept_length(assert_lossless(trainer.server, target)) < 1.1

    rest = {"d2t": ids - torch.arange(len(ids)), BORROWED[0]: torch.zeros_like(head.embedding)}
    assert send(trainer, rest, selector="draft")["success"]
    assert_drafts_as(trainer.server, target, head)
    assert trainer.checksums("target") == before


def test_a_bad_update_of_the_head_changes_nothing(trainer, target, head):
    before, tensors = trainer.checksums("all"), tensors_of(head)
    zeros = {"fc.weight": torch.zeros_like(tensors["fc.weight"])}
    d2t, norm = tensors["d2t"], tensors["norm.weight"]
    faults = [
        ({"lm_head.weight": torch.zeros(300, 64)}, "lm_head.weight is [300, 64]"),
        ({"layers.0.self_attn.qkv_proj.weight": torch.zeros(3, 3)}, "unchanged"),
        ({"d2t": d2t.flip(0), "norm.weight": norm * torch.nan}, "NaN"),
        ({"d2t": d2t + tiny.VOCAB}, "for 256 target tokens"),
        ({"d2t": d2t - tiny.VOCAB}, "for 256 target tokens"),
        ({"d2t": d2t[:-1]}, "d2t is [223]"),
        ({"d2t": d2t.bfloat16()}, "integers"),
        ({"d2t": -torch.arange(len(d2t))}, "several draft tokens"),
    ]
    for fault, cause in faults:
        assert_refused(trainer.by_tensor(zeros | fault, selector="draft"), cause)
    assert_refused(trainer.by_group(zeros | faults[0][0], selector="draft"), faults[0][1])
    direct = {"model.fc.weight": zeros["fc.weight"], f"model.{BORROWED[0]}": head.embedding * 0}
    assert_refused(trainer.by_tensor(direct, selector="draft", load_format="direct"), BORROWED[0])
    assert trainer.checksums("all") == before
    assert_drafts_as(trainer.server, target, head)


def test_a_head_sent_as_the_target_is_refused(trainer, target, head, tmp_path):
    before = trainer.checksums("all")
    original = dialects.Original(head.folder, head.plan, str(target.folder), head.embedding)
    for write in dialects.WRITERS:
        write(original, folder := tmp_path / write.__name__)
        assert_refused(trainer.by_disk(SimpleNamespace(folder=folder)), "holds a draft head")
    for send in (trainer.by_tensor, trainer.by_bucket, trainer.by_group):
        assert_refused(send(tensors_of(head)), "belongs to a draft head")
    assert trainer.checksums("all") == before
    assert_drafts_as(trainer.server, target, head)


def test_the_head_outlives_a_release_of_memory(trainer, target, head):
    [before] = trainer.checksums("target")
    trainer.release_and_resume()
    [discarded] = trainer.checksums("target")
    assert all(discarded[name] != before[name] for name in before)
    assert trainer.by_tensor(tensors_of(target))["success"]
    assert_drafts_as(trainer.server, target, head)


def test_a_trainers_own_check_of_an_update_passes(trainer, target, head):
    """It spoils the weights, sends them, and expects to find what it began with."""
    before = trainer.checksums("all")
    for model, options in ((target, {}), (head, {"selector": "draft"})):
        eagle.post(trainer.server, "weights_checker", action="reset_tensors", **options)
        assert trainer.checksums("all") != before
        assert trainer.by_tensor(tensors_of(model), **options)["success"]
        assert trainer.checksums("all") == before


def test_a_head_without_a_plan_is_kept_apart_too(launch, target, other, head_of):
    head = head_of("llama", lm_head="target", draft_vocab_size=tiny.VOCAB, token_map="none")
    unread = ("--speculative-draft-load-format", "dummy")
    with launch(*flags(target, head), *unread, *ADMIN, SAVER, env=HARDWARE) as server:
        trainer = Trainer(server)
        assert eagle.status(server)["plan"] is None
        zeros = dict.fromkeys(BORROWED, torch.zeros_like(head.embedding))
        assert trainer.by_tensor(tensors_of(head) | zeros, selector="draft")["success"]
        reversal = torch.arange(tiny.VOCAB - 1, -tiny.VOCAB, -2)
        assert_refused(trainer.by_tensor({"d2t": reversal}, selector="draft"), "without such a map")
        assert_drafts_as(server, target, head)

        trainer.release_and_resume()
        assert trainer.by_disk(other)["success"]
        assert_lossless(server, other)
        assert trainer.by_tensor(tensors_of(target))["success"]
        assert_drafts_as(server, target, head)


def test_the_head_and_every_size_outlive_an_update_of_the_target(launch, target, head, other):
    prompts, lengths = tiny.prompts(3, 17, 8), (33, 12, 25)
    settings = [{"temperature": 0, "ignore_eos": True, "max_new_tokens": n} for n in lengths]
    adaptive = (*flags(target, head, TREE), *LOOKUP, *GOVERNOR, *ADMIN, SAVER)
    with launch(*adaptive, env=SWITCHING | HARDWARE) as server:
        trainer = Trainer(server)
        before = own_checksums(trainer)
        server.generate(input_ids=prompts, sampling_params=settings)
        trainer.release_and_resume()
        assert trainer.by_disk(other, recapture_cuda_graph=True)["success"]
        assert own_checksums(trainer) == before

        earlier = eagle.status(server)
        fast = server.generate(input_ids=prompts, sampling_params=settings)
        later = eagle.status(server)
        assert later["direct_steps"] > earlier["direct_steps"]
        assert len(later["gears"]) == 4 and all(g not in earlier["gears"] for g in later["gears"])
        checked = assert_lossless(server, other, prompts, lengths)
        assert [each["output_ids"] for each in fast] == [each["output_ids"] for each in checked]


@pytest.mark.slow
def test_kv_writes_that_were_put_off_do_no_harm_after_a_release(launch, target, head):
    sizes = {"TEST_DRAFT_SIZES": "0," * 20 + "3" + ",3" * 500}
    governed = (*flags(target, head), *GOVERNOR, *ADMIN, SAVER, "--skip-server-warmup")
    with launch(*governed, env=sizes | HARDWARE) as server:
        trainer = Trainer(server)
        eagle.greedy(server, tiny.prompts(2, seed=1), [16])  # in slots that the next prompt takes
        assert eagle.sizes_used(server) == [(0, 1)]
        trainer.release_and_resume()
        assert trainer.by_tensor(tensors_of(target))["success"]
        assert_drafts_as(server, target, head)


@pytest.mark.slow
def test_one_ranks_bad_shard_is_refused_on_all(launch, target, head):
    with launch(*flags(target, head), *ADMIN, "--tp-size", 2) as server:
        trainer = Trainer(server, ranks=2)
        before, name = trainer.checksums("all"), "layers.0.mlp.up_proj.weight"
        spoiled = torch.zeros_like(tensors_of(head)[name])
        spoiled[-1] = torch.nan  # only the last rank loads this row
        assert_refused(trainer.by_tensor({name: spoiled}, selector="draft"), "NaN")
        assert_refused(trainer.by_disk(head), "holds a draft head")
        assert trainer.checksums("all") == before
        assert_drafts_as(server, target, head)


@pytest.mark.slow
def test_replicas_that_meet_an_update_in_different_steps_go_on(launch, head_of):
    head = head_of("qwen3_moe")
    layout = (*eagle.dp_attention(), "--enable-dp-attention-local-control-broadcast")
    staggered = {"TEST_STAGGERED_CONTROL": "1"}
    with launch(*flags(head.target, head), *ADMIN, *layout, env=staggered) as server:
        trainer = Trainer(server, ranks=2)
        assert_refused(trainer.by_disk(head), "holds a draft head")
        assert trainer.by_disk(head.target)["success"]
        assert_lossless(server, head.target)
