"""What a server reports of its drafts: /server_info, Prometheus and `sgl-eagle3 status`."""

import math

import pytest
import torch

from sgl_eagle3.bench import figures
from sgl_eagle3.checkpoint.head import read_head
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.model import acceptance
from sgl_eagle3.model.drafter import TargetWeights, load_drafter
from sgl_eagle3.samples import Sample
from support import eagle, tiny
from support.eagle import ADMIN, CHAIN, GOVERNOR, LOOKUP, SWITCHING, TREE, flags
from support.operating import answer, command, metric, report, scrape, until

REPORTING = ("--enable-metrics", "--skip-server-warmup", *ADMIN)
OVERLAP = {"TEST_OVERLAP": "1"}
slow = pytest.mark.slow


def total(counts):
    return sum(map(sum, counts.values()))


def accepted_by_position(answers, positions):
    rounds = [pair for each in answers for pair in eagle.histogram(each).items()]
    return [sum(n for accepted, n in rounds if accepted > at) for at in range(positions)]


@pytest.mark.parametrize(
    ("tree", "more", "env"),
    [
        pytest.param(CHAIN, (), OVERLAP, id="chain", marks=slow),
        pytest.param(TREE, (), OVERLAP, id="as-on-a-gpu", marks=pytest.mark.both_versions),
        pytest.param(TREE, (*LOOKUP, *GOVERNOR), SWITCHING, id="as-on-a-cpu"),
        pytest.param(CHAIN, (*LOOKUP, *GOVERNOR), SWITCHING | OVERLAP, id="steered", marks=slow),
    ],
)
def test_the_counters_are_the_sums_of_what_each_request_got(launch, target, head, tree, more, env):
    texts = target.training_text[:6].tolist()
    prompts = [*(text + text[:6] for text in texts), *tiny.prompts(5, 9)]
    with launch(*flags(target, head, tree), *more, *REPORTING, env=env) as server:
        answers = answer(server, prompts[:3], 40) + answer(server, prompts[3:], 25, temperature=0.7)
        answers += eagle.assert_lossless(server, target)  # never on the fast path
        status = eagle.status(server)
        for name in ("drafted", "accepted"):
            for source, counts in status[name].items():
                samples = scrape(server, f"eagle3_{name}_tokens_total", source=source)
                found = {int(each.labels["position"]): each.value for each in samples}
                assert found == dict(enumerate(counts, 1))
        [ours] = scrape(server, "eagle3_rounds_total")
        assert ours.labels == scrape(server, "max_total_num_tokens")[0].labels
        assert metric(server, "head", head_id=identify(head.folder).id) == 1
        assert math.isnan(metric(server, "speedup")) == (status["speedup"] is None) == (not more)

    def reported(key):
        return sum(each["meta_info"][key] for each in answers)

    assert status["rounds"] == ours.value == reported("spec_verify_ct")
    assert total(status["drafted"]) == reported("spec_num_proposed_drafts")
    accepted = [sum(both) for both in zip(*status["accepted"].values(), strict=True)]
    assert accepted == accepted_by_position(answers, len(accepted))
    assert all(status["accepted"]["head"][:2]) and any(status["accepted"]["lookup"]) == bool(more)
    if not more:
        assert len(accepted) == tree[0] and status["draft_size"]["draft_tokens"] == tree[2]
        assert (status["drafted"]["head"][0] > status["rounds"]) == (tree == TREE)


@slow
@pytest.mark.both_versions
def test_status_bench_and_train_give_one_accept_length(launch, target, head):
    prompts, lengths = target.training_text[:4, :6].tolist(), range(12, 16)
    with launch(*flags(target, head, CHAIN), *REPORTING, env=OVERLAP) as server:
        served = [server.complete([p], n)[0] for p, n in zip(prompts, lengths, strict=True)]
        status = eagle.status(server)
    texts = []
    for prompt, each in zip(prompts, served, strict=True):
        tokens = torch.tensor(prompt + each.token_ids)
        [states], _ = target.states(tokens[None, :-1], head.plan.taps)
        texts.append(Sample(tokens, states, len(prompt)))
    weights = TargetWeights.load(target.folder)
    drafter = load_drafter(head.plan, read_head(Folder(head.folder)), weights)
    predicted = acceptance.accept_length(acceptance.rounds(drafter, texts, CHAIN[0]))
    assert status["accept_length"] == figures.accept_length(served) == predicted
    # Some last round went past its answer's end.
    assert predicted < 1 + total(status["accepted"]) / status["rounds"]


def test_lookup_does_not_hide_a_useless_head(launch, target, head_of):
    random = head_of("llama", updates=0)
    quoting = [text + text[:6] for text in target.training_text[:24].tolist()]
    with launch(*flags(target, random, TREE), *LOOKUP, *REPORTING) as server:
        for _ in range(2):
            answer(server, quoting, 16)
        status = eagle.status(server)
    assert status["accept_length"] > 1.2 and status["first_choice_rate"] < 0.06
    assert sum(status["accepted"]["lookup"]) > 5 * sum(status["accepted"]["head"])


def test_a_failing_head_is_told_from_a_governor_that_steps_aside(
    launch, target, head, head_of, tmp_path
):
    def serve():
        answer(server, tiny.prompts(5), 200)

    random = head_of("llama", updates=0)
    with launch(*flags(target, random, TREE), *GOVERNOR, *REPORTING) as server:
        first = command("status", server)
        assert first.status == 0 and "too little traffic" in first.out
        until(lambda: eagle.status(server)["state"] == "failing", serve)
        failing = command("status", server)
        assert failing.status == 1 and "warning[nothing-accepted]" in failing.out
        assert metric(server, "finding", code="nothing-accepted") == 1
        until(lambda: eagle.status(server)["draft_size"]["steps"] == 0, serve)

        assert command("swap", server, head.folder).status == 0
        serve()
        assert eagle.codes(server) == [] and eagle.status(server)["state"] != "failing"
        assert metric(server, "finding", code="nothing-accepted") == 0
        assert server.log.count("sgl-eagle3 probe") == 1

    env = {"TEST_DRAFT_SIZES": "0," * 20 + "3"}
    (blocked := tmp_path / "a file").touch()
    recording = ("--eagle3-record", blocked / "traffic")
    with launch(*flags(target, head, TREE), *GOVERNOR, *REPORTING, *recording, env=env) as server:
        assert eagle.codes(server) == ["record-failed"]  # which stops no server, and can pass
        blocked.unlink()
        until(lambda: not eagle.codes(server), serve)
        aside = report("status", server)
        assert (aside["state"], aside["pays"], aside["findings"]) == ("stepped_aside", False, [])
        assert metric(server, "state", state="stepped_aside") == 1


@slow
def test_a_server_that_fell_back_says_so(launch, target, head):
    with launch(*flags(target, head), *REPORTING, env={"TEST_FAULT": "nan:all"}) as server:
        answer(server, tiny.prompts(5), 4)
        shown, swapped = command("status", server), command("swap", server, head.folder)
        assert metric(server, "state", state="plain") == 1
    assert shown.status == 1 and "error[draft-failed]" in shown.out
    assert swapped.status == 1 and "serves without an EAGLE3 head" in swapped.err


@slow
def test_a_fault_in_the_counters_costs_only_them(launch, target, head):
    with launch(*flags(target, head), *REPORTING, env={"TEST_FAULT": "counters:all"}) as server:
        eagle.assert_drafts_as(head, server)
        assert eagle.codes(server) == ["not-counted"]
