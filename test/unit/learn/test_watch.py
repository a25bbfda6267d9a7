"""When `learn --watch` begins a round, whatever befalls its servers."""

import pytest

from sgl_eagle3.checkpoint.values import HeadIdentity
from sgl_eagle3.cli.main import main
from sgl_eagle3.errors import UserError
from sgl_eagle3.learn.outcome import Outcome
from sgl_eagle3.model.acceptance import Comparison
from support.scripted_fleet import Replica, ScriptedFleet, write_head

JUDGED = Outcome("kept", HeadIdentity("a\x1b[2J"), 400, traffic=Comparison(9, 9, 2, 2, (0, 0)))
DECLINED = Outcome("too-little-data", HeadIdentity("a"), 99, more_prompts=1)


@pytest.fixture
def servers(monkeypatch, tmp_path):
    def report(replica, usual=Replica.report):
        return usual(replica) | {"can_swap": True, "recording": {"written": replica.rounds}}

    monkeypatch.setattr(Replica, "report", report)
    return ScriptedFleet(monkeypatch, write_head(tmp_path / "launched", 0), 3)


@pytest.fixture
def watch(servers, monkeypatch, tmp_path):
    """Returns when each round began."""
    monkeypatch.setattr("os.nice", lambda _: 0)
    monkeypatch.setattr("torch.set_flush_denormal", lambda _: None)
    monkeypatch.setattr("gc.collect", lambda: None)
    monkeypatch.setattr("sgl_eagle3.learn.watch.time", servers)
    monkeypatch.setattr("sgl_eagle3.learn.watch._POLL_SECONDS", 20)

    def run(outcome, meanwhile=lambda: None):
        began, usual_sleep = [], servers.sleep

        def one_round(*_):
            began.append(servers.now)
            if isinstance(outcome, Exception):
                raise outcome
            return outcome

        def sleep(seconds):
            usual_sleep(seconds)
            meanwhile()
            if servers.now > 800:
                raise KeyboardInterrupt

        monkeypatch.setattr("sgl_eagle3.learn.watch._round", one_round)
        monkeypatch.setattr(servers, "sleep", sleep)
        options = ["--out", str(tmp_path / "out"), "--watch", "--minutes=4"]
        assert main(["learn", *servers.urls, *options]) == 130
        return began

    return run


@pytest.mark.parametrize(
    "outcome", [DECLINED, UserError("unlearnable", "relaunch"), OSError(28, "No space left")]
)
def test_rounds_that_come_to_nothing_go_on_and_get_rarer(watch, outcome):
    assert watch(outcome) == [0, 40, 120, 280, 520, 760]


def test_a_change_of_target_is_named_once_and_waited_out(servers, watch, capsys):
    def update_one_by_one():
        for number, server in enumerate(servers, 1):
            server.target = "new" if servers.now >= 100 * number else "one"

    began = watch(JUDGED, update_one_by_one)
    assert began[:7] == [0, 20, 40, 60, 80, 300, 320]
    said = capsys.readouterr().out
    assert said.count("serve different targets") == 2  # as the two that it names have changed
    assert "\x1b" not in said


def test_a_trial_is_waited_for_only_until_the_head_is_judged_somewhere(servers, watch, tmp_path):
    new, servers[0].load, servers[1].load = write_head(tmp_path / "new", 1), 5, 0
    for server in servers[:2]:
        server.swap(new)
    assert watch(JUDGED)[:2] == [0, 200] and servers[1].trial_left
