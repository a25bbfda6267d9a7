"""`swap` on a fleet: who gets a head when, and what the report then says."""

import json

import pytest

from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.cli.main import main
from support.scripted_fleet import ScriptedFleet, write_head


@pytest.fixture
def old(tmp_path):
    return write_head(tmp_path / "old", 0)


@pytest.fixture
def new(tmp_path):
    return write_head(tmp_path / "new", 1)


@pytest.fixture
def servers(monkeypatch, old):
    return ScriptedFleet(monkeypatch, old, 4)


@pytest.fixture
def swap(servers, capsys):
    def run(*words):
        status = main(["swap", *servers.urls, *map(str, words), "--json"])
        report = json.loads(capsys.readouterr().out)
        assert status == (not report["success"])
        return report | {"said": " ".join(each["message"] for each in report["findings"])}

    return run


def test_the_busiest_goes_first_and_its_rollback_spares_the_others(servers, swap, old, new):
    servers[0].rounds, servers[2].load, servers[2].dislikes = 10**6, 200, {new}
    report = swap(new)
    assert [each.given for each in servers] == [[], [], [new], []]
    assert (report["success"], report["trial"]) == (False, "rolled_back")
    assert report["head"]["id"] == identify(old).id

    servers[1].load = 300  # the earlier verdict does not bind an operator who insists
    assert swap(new)["trial"] == "passed" and servers.heads == [new] * 4


def test_a_rollout_that_runs_out_of_time_goes_on_where_it_was(servers, swap, old, new):
    report = swap(new, "--minutes", 0.05)
    assert (report["success"], report["trial"]) == (False, "running")
    assert [each["on_trial"] for each in report["servers"]] == [True, False, False, False]
    servers[3].load, servers[0].dislikes = 500, {new}
    assert swap(new)["trial"] == "rolled_back" and not servers[3].given


def test_without_traffic_all_take_the_head_on_trial(servers, swap, new):
    for each in servers:
        each.load = 0
    report = swap(new)
    assert report["success"] and all(each["on_trial"] for each in report["servers"])
    assert 10 <= servers.now < 15


def test_a_head_that_gets_no_trial_is_not_waited_for(servers, swap, new, monkeypatch):
    monkeypatch.setattr("support.scripted_fleet.TRIAL_ROUNDS", 0)
    assert swap(new)["success"] and servers.heads == [new] * 4 and servers.now < 5


def test_another_takes_over_from_a_canary_without_traffic(servers, swap, new):
    swap(new, "--minutes", 0.01)
    servers[0].load = 0
    assert swap(new)["trial"] == "passed" and servers.heads == [new] * 4


def test_another_takes_over_from_one_that_dies_which_is_named(servers, swap, new):
    servers[0].dies_on_trial = True
    report = swap(new)
    assert report["trial"] == "passed" and servers.heads[1:] == [new] * 3
    assert not report["success"] and servers[0].url in report["said"]


def test_a_head_that_kills_its_servers_does_not_reach_them_all(servers, swap, new):
    for each in servers:
        each.dies_on_trial = True
    assert not swap(new)["success"] and servers[3].is_up and not servers[3].given


def test_a_head_that_all_refuse_gets_their_reason(servers, swap, new):
    for each in servers:
        each.refuses = True
    assert swap(new)["said"] == "not here"


def test_other_weights_under_the_same_name_do_not_stay(servers, swap, old, new, tmp_path):
    other, usual = write_head(tmp_path / "other", 2), servers[1].swap
    servers[1].swap = lambda head: usual(other)
    assert "another head under that name" in swap(new)["said"]
    assert servers.heads == [new, old, new, new]


def test_a_rollback_skips_those_that_the_last_swap_has_not_reached(servers, swap, new, tmp_path):
    swap(new)
    servers.sleep(60)
    swap(write_head(tmp_path / "third", 2), "--minutes", 0.01)
    assert swap("--rollback")["success"] and servers.heads == [new] * 4


def test_prefill_and_decode_servers_change_together(servers, swap, old, new):
    for each, role in zip(servers, ("prefill", "decode") * 2, strict=True):
        each.role, each.dislikes = role, {new}
    assert swap(new)["trial"] == "rolled_back" and servers.heads == [new, old] * 2
    assert swap("--rollback")["success"] and servers.heads == [old] * 4
    servers[1].dislikes = servers[3].dislikes = set()
    assert swap(new)["trial"] == "passed"


def test_a_swap_that_comes_meanwhile_is_not_undone(servers, swap, new, tmp_path):
    later, usual = write_head(tmp_path / "later", 2), servers[0].swap
    servers[0].swap = lambda head: servers[3].swap(later) and usual(head)
    assert not swap(new)["success"] and servers.heads == [new, new, new, later]


def test_different_targets_are_refused(servers, swap, new):
    servers[2].target = "another"
    assert "different targets" in swap(new)["said"] and not any(each.given for each in servers)


@pytest.mark.parametrize("words", [(), ("a.invalid:2",), ("head", "--rollback")])
def test_a_head_is_never_taken_for_a_url_nor_a_url_for_a_head(servers, words):
    with pytest.raises(SystemExit, match="2"):
        main(["swap", servers[0].url, *words])
