"""Replacing the head of a server that is serving."""

import contextlib
import json
import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx
import pytest
import torch

from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.servers.connection import AdminClient
from sgl_eagle3.servers.files import deliver
from support import dialects, eagle, tiny
from support.eagle import ADMIN, CHAIN, GOVERNOR, LOOKUP, SWITCHING, TREE, assert_drafts_as, flags
from support.operating import answer, command, metric, report, scrape, unchanged_replies, until
from support.trainer import Trainer, tensors_of

pytestmark = pytest.mark.both_versions_when_slow
slow = pytest.mark.slow
MOE = "qwen3_moe"  # SGLang's Llama has no DP attention
SLOW_WORKERS = {"SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "120"}  # for a busy machine
LM_HEAD = "lm_head.weight"


@pytest.fixture(scope="module")
def other(head_of):
    return head_of("llama", updates=60)


@pytest.fixture(scope="module")
def reordered(other, tmp_path_factory):
    """The other head with its draft tokens in reverse, which is useless without its d2t."""

    def reverse(tensors):
        ids = (tensors["d2t"] + torch.arange(len(tensors["d2t"]))).flip(0)
        changed = {"d2t": ids - torch.arange(len(ids)), LM_HEAD: tensors[LM_HEAD].flip(0)}
        return tiny.without(tensors, "t2d") | changed

    return tiny.edited_copy(other.folder, tmp_path_factory.mktemp("new") / "head", tensors=reverse)


@pytest.fixture(scope="module")
def shared(launch, target, head):
    with launch(*flags(target, head), *ADMIN, "--enable-metrics") as server:
        yield server


def served(server):
    [head_id] = {status["head"]["id"] for status in eagle.statuses(server)}
    return head_id


def delivered(server, folder):
    with contextlib.closing(AdminClient(server.url, ADMIN[1])) as admin:
        return deliver(admin, folder)["head"]


def drafts(server, **more):
    """How many of a long prompt's tokens were cached, and what was accepted after it."""
    [prompt], settings = tiny.prompts(60), {"temperature": 0, "max_new_tokens": 40}
    reply = server.generate(input_ids=prompt, sampling_params=settings, **more)
    return reply["meta_info"]["cached_tokens"], eagle.histogram(reply), reply["output_ids"]


def with_provenance(head, folder, **provenance):
    def edit(config):
        config["eagle_config"]["provenance"] = provenance
        return config

    return tiny.edited_copy(head, folder, edit)


def assert_refused(outcome, code, cause):
    assert outcome.status == 1 and f"error[{code}]" in outcome.err and cause in outcome.err


@pytest.mark.both_versions
def test_the_new_head_drafts_until_the_old_one_is_restored(shared, head, other, reordered):
    swapped = report("swap", shared, reordered)
    assert swapped["head"]["id"] == served(shared) == identify(reordered).id
    assert 0 < swapped["pause_seconds"] < 5 and eagle.status(shared)["on_trial"]
    assert eagle.status(shared)["trials"] == {served(shared): "running"}
    assert_drafts_as(other, shared)
    assert "already" in command("swap", shared, reordered).out

    assert command("swap", shared, "--rollback").status == 0
    assert served(shared) == identify(head.folder).id
    assert eagle.status(shared)["trials"] == {identify(reordered).id: "withdrawn"}
    assert_drafts_as(head, shared)
    assert_refused(command("swap", shared, "--rollback"), "refused", "no earlier head")


def test_a_rollback_needs_no_file(shared, head, other, tmp_path):
    folder = tiny.edited_copy(other.folder, tmp_path / "gone")
    assert command("swap", shared, folder).status == 0
    (folder / "model.safetensors").unlink()
    assert command("swap", shared, head.folder).status == 0
    assert command("swap", shared, "--rollback").status == 0
    assert_drafts_as(other, shared)
    assert command("swap", shared, head.folder).status == 0


@pytest.mark.both_versions
def test_a_head_is_delivered_from_another_machine(shared, head, other, reordered):
    for _ in range(2):  # a retry must not cost the way back
        assert delivered(shared, reordered)["path"] is None
    assert served(shared) == identify(reordered).id
    assert_drafts_as(other, shared)
    assert report("swap", shared, "--rollback")["head"]["id"] == identify(head.folder).id


def under_a_new_id(head, folder, **provenance):
    """It drafts as `head` does."""
    stray = {f"unused.{folder.name}": torch.zeros(1)}
    copy = tiny.edited_copy(head.folder, folder / "copy", tensors=lambda tensors: tensors | stray)
    return with_provenance(copy, folder / "head", **provenance)


@pytest.mark.both_versions
def test_no_head_reads_what_an_unrelated_one_has_cached(shared, head, head_of, tmp_path):
    assert served(shared) == identify(head.folder).id
    _, *as_launched = drafts(shared)
    cached, *behind_a_prefix = drafts(shared)
    assert cached >= 58 and behind_a_prefix == as_launched
    random = report("swap", shared, head_of("llama", updates=0).folder)["head"]["id"]
    until(lambda: eagle.flushes(shared))
    assert drafts(shared)[1] != as_launched[0]

    grown = under_a_new_id(head, tmp_path / "grown", parent=random, from_blank=True)
    assert command("swap", shared, grown).status == 0
    for own in ({}, {"extra_key": "tenant"}, {"cache_salt": "tenant"}):
        assert [drafts(shared, **own) for _ in "12"] == [(n, *as_launched) for n in (0, cached)]
    assert command("swap", shared, "--rollback").status == 0
    assert drafts(shared)[0] == cached
    assert command("swap", shared, head.folder).status == 0


def test_a_gentle_fine_tune_keeps_the_cache(shared, head, tmp_path):
    drafts(shared)
    for name in ("child", "grandchild"):
        tuned = under_a_new_id(head, tmp_path / name, parent=served(shared))
        assert command("swap", shared, tuned).status == 0
        assert drafts(shared)[0] >= 58
    assert command("swap", shared, head.folder).status == 0
    assert drafts(shared)[0] >= 58


def test_requests_from_before_a_swap_do_not_count_against_the_head(shared, head, tmp_path):
    new, before = under_a_new_id(head, tmp_path / "new"), eagle.status(shared)["rounds"]
    with ThreadPoolExecutor() as pool:
        pool.submit(answer, shared, tiny.prompts(*[5] * 8), 450)
        until(lambda: eagle.status(shared)["rounds"] > before, lambda: None)
        eagle.post(shared, "eagle3/swap", head=str(new))
        before = eagle.status(shared)["rounds"]
    after = eagle.status(shared)
    assert after["rounds"] > before + 64 and after["first_choice_rate"] is None
    assert command("swap", shared, "--rollback").status == 0


def test_a_head_in_any_dialect_is_swapped_in(shared, target, head, other, tmp_path):
    embedding = target.model.get_input_embeddings().weight.detach()
    original = dialects.Original(other.folder, other.plan, str(target.folder), embedding)
    for write in dialects.WRITERS[:-1]:  # DeepSpec's has five taps
        write(original, tmp_path / write.__name__)
        outcome = command("swap", shared, tmp_path / write.__name__)
        assert outcome.status == 0, outcome.err
        assert_drafts_as(other, shared)
        assert command("swap", shared, "--rollback").status == 0


def test_what_cannot_serve_is_refused_and_the_old_head_serves_on(
    shared, target, head, head_of, tmp_path
):
    def with_nan(tensors):
        tensors["fc.weight"][3, 5] = torch.nan
        return tensors

    def other_taps(config):
        config["eagle_config"][dialects.IDS] = [0, 2, 5]
        return config

    def narrow(tensors):
        return tensors | {"fc.weight": tensors["fc.weight"][:, :100].contiguous()}

    cases = [
        (tiny.edited_copy(head.folder, tmp_path / "nan", tensors=with_nan), "not-finite", "fc."),
        (tiny.edited_copy(head.folder, tmp_path / "taps", other_taps), "swap-misfit", "(1, 3, 6)"),
        (tiny.edited_copy(head.folder, tmp_path / "fc", tensors=narrow), "fc-width", "100"),
        (head_of("llama", updates=0, layers=2).folder, "swap-misfit", "layers: 2 in the new"),
        (tmp_path / "absent\x1b[31m", "not-found", "absent\\x1b[31m"),
    ]
    before = metric(shared, "swaps_total", outcome="refused")
    for folder, code, cause in cases:
        assert_refused(command("swap", shared, folder), code, cause)
    with contextlib.chdir(tmp_path):
        assert_refused(command("swap", shared, "./nan"), "refused", str(tmp_path / "nan"))
    assert not report("swap", shared, target.folder)["success"]
    assert metric(shared, "swaps_total", outcome="refused") == before + len(cases) + 2
    with pytest.raises(httpx.HTTPStatusError, match="400"):
        eagle.post(shared, "eagle3/swap", head=str(head.folder), replaces="another")
    assert_refused(command("swap", shared, "--pause"), "refused", "--eagle3-governor on")
    assert served(shared) == identify(head.folder).id
    assert_drafts_as(head, shared)


@pytest.mark.both_versions
def test_what_json_cannot_hold_breaks_no_report(shared, head, other, tmp_path):
    odd = {"by": "\ud800", "\udc00": [math.nan, 1 << 70]}
    folder = with_provenance(other.folder, tmp_path / "odd", **odd)
    folder = folder.rename(tmp_path / os.fsdecode(b"caf\xe9"))
    (link := tmp_path / "link").symlink_to(folder)
    assert "not UTF-8" in command("swap", shared, folder).err
    headers = {"Authorization": f"Bearer {ADMIN[1]}", "Content-Type": "application/json"}
    for body in ({"head": str(folder)}, {"head": str(link), "replaces": "\ud800"}):
        reply = httpx.post(f"{shared.url}/eagle3/swap", content=json.dumps(body), headers=headers)
        assert reply.status_code == 400
    swapped = report("swap", shared, link)["head"]
    assert swapped["path"].endswith("caf\\udce9") and swapped["provenance"]["by"] == "\\ud800"
    assert served(shared) == swapped["id"] == report("status", shared)["head"]["id"]
    assert command("swap", shared, "--rollback").status == 0


@pytest.mark.both_versions
def test_every_route_wants_the_admin_key(shared, head, monkeypatch):
    paths = httpx.get(f"{shared.url}/openapi.json").json()["paths"]
    ours = [path for path in paths if "eagle3" in path]
    assert len(ours) == 6  # it records nothing, so it gives no hidden states and no files
    for path in ours:
        for method in ("GET", "HEAD", "POST", "PUT", "DELETE"):
            for headers in ({}, {"Authorization": "Bearer wrong"}):
                assert httpx.request(method, shared.url + path, headers=headers).status_code == 401
    outcome = command("swap", shared, head.folder, key="wrong")
    assert outcome.status == 1 and "--admin-api-key" in outcome.err
    assert command("status", shared, key=None).status == 0
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", ADMIN[1])
    assert_refused(command("swap", shared, "--pause", key=None), "refused", "--eagle3-governor on")


@pytest.mark.both_versions
def test_no_key_is_shown(shared):
    for text in (json.dumps(shared.info()), shared.log):
        assert "admin_api_key" in text and not re.search(rf"key\W+{ADMIN[1]}", text)


def test_a_random_head_is_rolled_back_and_a_good_one_stays(shared, target, head, head_of, tmp_path):
    def serve():
        answer(shared, target.training_text[:16, :4].tolist(), 30)

    until(lambda: not eagle.status(shared)["on_trial"], serve)
    for name in "abc":  # the good head outlasts swaps that come before any verdict
        random = tiny.edited_copy(head_of("llama", updates=0).folder, tmp_path / name)
        assert command("swap", shared, random).status == 0
    until(lambda: served(shared) == identify(head.folder).id, serve)
    assert eagle.codes(shared) == ["rolled-back"] and "warning[rolled-back]" in shared.log
    assert metric(shared, "swaps_total", outcome="rolled_back") == 2
    assert eagle.status(shared)["trials"][identify(random).id] == "rolled_back"
    assert_drafts_as(head, shared)

    serve()
    assert command("swap", shared, head.folder).status == 0
    until(lambda: not eagle.status(shared)["on_trial"], serve)
    assert eagle.codes(shared) == [] and eagle.status(shared)["previous_head"]
    assert eagle.status(shared)["trials"][served(shared)] == "passed"


@pytest.mark.parametrize(
    ("more", "env", "swaps"),
    [
        pytest.param(("--tp-size", 2), {"TEST_OVERLAP": "1"}, 5, id="two-ranks", marks=slow),
        pytest.param((*LOOKUP, *GOVERNOR), SWITCHING, 50, id="fast-path", marks=slow),
        pytest.param(("--tokenizer-worker-num", 2), SLOW_WORKERS, 5, id="tokenizers", marks=slow),
        pytest.param((), {"SGLANG_USE_PICKLE_IPC": "0"}, 5, id="msgpack", marks=slow),
    ],
)
def test_no_reply_changes_under_load(launch, target, head, other, reordered, more, env, swaps):
    is_cold = "SGLANG_USE_PICKLE_IPC" in env or "--tokenizer-worker-num" in more
    with launch(*flags(target, head), *ADMIN, *more, env=env, cold=is_cold) as server:
        delivered(server, reordered)
        with unchanged_replies(server, tiny.prompts(5, 21, 9), 40) as replies:
            for _ in range(swaps):
                assert command("swap", server, "--rollback").status == 0
                assert command("swap", server, reordered).status == 0
        assert replies and served(server) == identify(reordered).id
        if LOOKUP[0] not in more:
            assert_drafts_as(other, server)


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=slow)])
def test_a_failure_on_one_rank_changes_none(launch, head_of, replicas):
    family, layout = ("llama", ("--tp-size", 2)) if replicas == 1 else (MOE, eagle.dp_attention())
    head, random, env = head_of(family), head_of(family, updates=0), {"TEST_FAULT": "swap:1"}
    metrics = ("--enable-metrics", "--enable-metrics-for-all-schedulers")
    with launch(*flags(head.target, head), *ADMIN, *layout, *metrics, env=env) as server:
        with unchanged_replies(server, tiny.prompts(5, 21), 40):
            assert_refused(command("swap", server, random.folder), "refused", "sabotaged")
        assert served(server) == identify(head.folder).id
        assert len(scrape(server, "eagle3_rounds_total")) == replicas
        for _ in range(replicas):  # requests go to them in turn
            assert_drafts_as(head, server)
            answer(server, tiny.prompts(3), 1)


@slow
def test_a_head_in_fp8_is_quantized_as_at_launch(launch, target, head, head_of, tmp_path):
    """On two ranks, for which SGLang shards and pads the weights."""

    def state():
        return Trainer(server).checksums("draft"), drafts(server, cache_salt=uuid4().hex)

    more = ("--speculative-draft-model-quantization", "fp8", "--dtype", "bfloat16", *ADMIN)
    hardware = {"TEST_FP8_HARDWARE": "1"}
    with launch(*flags(target, head), *more, "--tp-size", 2, env=hardware) as server:
        status, as_launched = eagle.status(server), state()
        assert (status["mode"], status["plan"]["quantization"]) == ("graph", "fp8")
        assert status["can_swap"]
        trainer = Trainer(server, ranks=2)
        refused = trainer.by_tensor(tensors_of(head), selector="draft")
        assert not refused["success"] and "takes no tensors" in refused["message"]
        with trainer.session(selector="draft"):
            pass
        assert state() == as_launched
        assert command("swap", server, head_of("llama", updates=0).folder).status == 0
        random = state()
        assert random[0] != as_launched[0] and random[1] != as_launched[1]
        delivered(server, under_a_new_id(head, tmp_path / "again"))
        assert state() == as_launched
        assert command("swap", server, "--rollback").status == 0
        assert state() == random


@slow
def test_replicas_roll_back_together(launch, head_of):
    head, random = head_of(MOE), head_of(MOE, updates=0)
    with launch(*flags(head.target, head), *ADMIN, *eagle.dp_attention()) as server:
        with unchanged_replies(server, tiny.prompts(5, 21, 9), 40):
            assert command("swap", server, random.folder).status == 0
            until(lambda: all(each["swaps"].get("rolled_back") for each in eagle.statuses(server)))
        assert report("status", server)["replicas"] == 2
        assert_drafts_as(head, server)


@pytest.mark.parametrize("governed", [True, pytest.param(False, marks=slow)])
def test_drafting_pauses_and_resumes(launch, target, head, tmp_path, governed):
    config = tmp_path / "adaptive.json"
    config.write_text(json.dumps({"1": {"candidate_steps": [3]}, "4": {"candidate_steps": [0]}}))
    adaptive = ("--speculative-adaptive", "--speculative-adaptive-config", config)
    launched = flags(target, head, TREE if governed else CHAIN)
    more, env = (GOVERNOR, {"TEST_DRAFT_SIZES": "3"}) if governed else (adaptive, {})

    def accept_length():
        return eagle.accept_length(eagle.assert_lossless(server, target, tiny.prompts(10), [60]))

    with launch(*launched, *more, *ADMIN, env=env) as server:
        for _ in range(2):
            assert command("swap", server, "--pause").status == 0
        assert accept_length() == 1 and report("status", server)["state"] == "paused"
        assert command("swap", server, "--resume").status == 0
        assert accept_length() > 1.2 and report("status", server)["state"] == "drafting"


@slow
def test_keys_are_asked_for_as_by_sglangs_weight_updates(launch, target, head):
    def statuses(server, key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        paths = ("update_weights_from_disk", "eagle3/swap")
        return [httpx.post(f"{server.url}/{path}", headers=headers).status_code for path in paths]

    for keys in ((), ("--api-key", "user"), ("--api-key", "user", *ADMIN)):
        with launch(*flags(target, head), *keys) as server:
            for key in (None, "user", ADMIN[1]):
                theirs, ours = statuses(server, key)
                assert ours == theirs
            for key in keys[1::2]:
                assert command("status", server, key=key).status == 0
                assert not re.search(rf"key\W+{key}", server.log)
