"""A server that starts with a blank head."""

import dataclasses
import json

import pytest

from sgl_eagle3.check import check
from sgl_eagle3.cli.main import main
from support import eagle, tiny
from support.eagle import ADMIN, CHAIN, EAGER, GOVERNOR, LOOKUP, TREE, flags
from support.operating import answer, command, metric, report, until

pytestmark = [pytest.mark.slow, pytest.mark.both_versions]


@pytest.fixture(scope="module")
def blank(target, tmp_path_factory):
    out = tmp_path_factory.mktemp("blank")
    assert main(["init", str(target.folder), "--out", str(out), "--draft-vocab-size=224"]) == 0
    return out


@pytest.fixture(scope="module")
def grown(target, blank, tmp_path_factory):
    plan = dataclasses.replace(check(str(target.folder), str(blank)).plan, dtype="float32")
    return tiny.TrainedHead(tmp_path_factory.mktemp("grown"), target, **vars(plan))


def steps_with_the_head(server):
    return sum(gear["batches"] for gear in eagle.status(server)["gears"] if gear["steps"])


def assert_quiet(server, target):
    eagle.assert_lossless(server, target)
    answer(server, [text + text[:6] for text in target.training_text[:4].tolist()], 100)
    status, shown = eagle.status(server), command("status", server)
    assert status["state"] in ("drafting", "stepped_aside") and not status["on_trial"]
    assert status["first_choice_rate"] is None and "nothing-accepted" not in server.log
    assert shown.status == 0 and "The head is blank" in shown.out


@pytest.mark.parametrize("graphs", [eagle.GRAPHS, EAGER], ids=["graphs", "eager"])
def test_the_head_runs_only_between_a_swap_and_its_rollback(
    launch, target, blank, grown, tmp_path, graphs
):
    def work():
        return steps_with_the_head(server), len(list(tmp_path.iterdir()))

    def serve():
        answer(server, target.training_text[:16, :4].tolist(), 30)

    launched = *flags(target, blank, TREE, graphs), *LOOKUP, *GOVERNOR, *ADMIN, "--enable-metrics"
    with launch(*launched, env={"TEST_SPY": str(tmp_path), "TEST_OVERLAP": "1"}) as server:
        at_launch = work()  # capturing has run it
        assert_quiet(server, target)
        assert work() == at_launch and eagle.codes(server) == []
        drafted = eagle.status(server)["drafted"]
        assert not any(drafted["head"]) and any(drafted["lookup"]) == (graphs != EAGER)
        assert metric(server, "state", state="failing") == 0

        head_id = report("swap", server, grown.folder)["head"]["id"]
        eagle.assert_lossless(server, target)
        assert steps_with_the_head(server) > 5
        until(lambda: not eagle.status(server)["on_trial"], serve)
        assert eagle.status(server)["trials"] == {head_id: "passed"}
        assert eagle.status(server)["first_choice_rate"] > 0.2

        for way_back in ("--rollback", blank):
            assert command("swap", server, way_back).status == 0
            before = work()
            assert_quiet(server, target)
            assert work() == before
            assert command("swap", server, grown.folder).status == 0


def test_without_the_governor_it_says_so_until_a_head_has_grown(launch, target, blank, grown):
    with launch(*flags(target, blank, CHAIN), *ADMIN) as server:
        assert_quiet(server, target)
        assert eagle.codes(server) == ["blank-drafts"]
        assert command("swap", server, grown.folder).status == 0
        assert eagle.codes(server) == []


def test_sglangs_adaptive_steps_stay_at_zero(launch, target, blank, grown, tmp_path):
    config = tmp_path / "adaptive.json"
    config.write_text(json.dumps({"1": {"candidate_steps": [3]}, "4": {"candidate_steps": [0]}}))
    adaptive = ("--speculative-adaptive", "--speculative-adaptive-config", config)
    with launch(*flags(target, blank, CHAIN), *adaptive, *ADMIN) as server:
        assert_quiet(server, target)
        assert not any(eagle.status(server)["drafted"]["head"])
        assert command("swap", server, grown.folder).status == 0
        answers = eagle.assert_lossless(server, target, tiny.prompts(10), [60])
        assert eagle.accept_length(answers) > 1.2


def test_stock_sglang_serves_it(launch, target, blank):
    with launch(*flags(target, blank, TREE), env={"SGL_EAGLE3": "0"}) as server:
        eagle.assert_lossless(server, target)
