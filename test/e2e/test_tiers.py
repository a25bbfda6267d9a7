"""A server on an SGLang that one tier does not fit. test_seams.py shows how that is found."""

import pytest

from support import eagle, tiny
from support.eagle import GOVERNOR, LOOKUP, SWITCHING, TREE, assert_lossless, flags

# Without these the others have nothing to run on; each has a test of its own.
FOUNDATIONS = ("cpu", "cpu_speculation", "launch", "speculative", "flags", "server_info")
# Each of these stands down with the tiers beside it.
BUILT_ON = {
    "cpu_adaptive": {"adaptive"},
    "swap": {"weight_sync", "monitoring", "control"},
    "pause": {"monitoring", "control"},
    "served_states": {"control", "recording"},
}


def broken(*names):
    return {"TEST_BREAK_TIERS": ",".join(names)}


def tiers_off(server):
    return {name for name, is_on in eagle.status(server)["tiers"].items() if not is_on}


def assert_said_once(log, *names):
    [line] = [line for line in log.splitlines() if "tiers do not fit" in line]
    assert all(f"{name} (" in line for name in names) and "Traceback" not in log


@pytest.fixture(scope="module")
def leaves(launch, target, head):
    with launch(*flags(target, head)) as server:
        assert tiers_off(server) == set()
        return [name for name in eagle.status(server)["tiers"] if name not in FOUNDATIONS]


def test_the_guarded_head_serves_without_any_other_tier(launch, target, head, leaves):
    others = [name for name in leaves if name not in ("flag_values", *BUILT_ON)]
    with launch(*flags(target, head), *LOOKUP, env=broken(*others)) as server:
        eagle.assert_drafts_as(head, server)
        assert tiers_off(server) == {*others, *BUILT_ON}
        assert eagle.status(server)["mode"] == "graph" and "not-steered" in eagle.codes(server)
        assert_said_once(server.log, *others)


@pytest.mark.slow
def test_each_tier_in_turn(launch, target, head, leaves):
    for name in leaves:
        adaptive = (*flags(target, head, TREE), *LOOKUP, *GOVERNOR)
        with launch(*adaptive, env=broken(name) | SWITCHING) as server:
            eagle.assert_head_drafts(server, target)
            above = {tier for tier, needs in BUILT_ON.items() if name in needs}
            assert tiers_off(server) == {name, *above}
            assert_said_once(server.log, name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flags", "server_info"])
def test_without_the_flags_or_the_report_the_head_is_still_guarded(launch, target, head, name):
    with launch(*flags(target, head), env=broken(name)) as server:
        eagle.assert_drafts_as(head, server)
        assert "sgl-eagle3: mode graph" in server.log
        assert_said_once(server.log, name)


def test_without_the_worker_sglang_serves_the_head_unrepaired(launch, target, head, tmp_path):
    short = tiny.edited_copy(
        head.folder, tmp_path / "head", lambda config: config | {"max_position_embeddings": 64}
    )
    env = broken("speculative") | {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}
    with launch(*flags(target, short), env=env) as server:
        eagle.assert_drafts_as(head, server)
        status = eagle.status(server)
        assert tiers_off(server) >= {"speculative", "adaptive", "weight_sync"}
        assert_said_once(server.log, "speculative")
    [finding] = status["findings"]
    assert (status["mode"], finding["code"], finding["level"]) == ("graph", "context", "warning")
    assert "sgl-eagle3 convert" in finding["remedy"]


def test_without_the_worker_a_misfit_is_still_refused(launch, target, head_of):
    misfit = head_of("llama", updates=0, target_hidden_size=96, hidden_size=48, embedding="head")
    with launch(*flags(target, misfit), env=broken("speculative")) as server:
        assert_lossless(server, target)
        assert (eagle.status(server)["mode"], eagle.codes(server)) == ("plain", ["fc-width"])


def test_without_the_check_stock_eagle3_runs_unless_faults_are_errors(launch, target, head):
    with launch(*flags(target, head), *LOOKUP, env=broken("launch")) as server:
        eagle.assert_drafts_as(head, server)
        assert "EAGLE3 runs unchecked" in server.log
        assert_said_once(server.log, "launch")
    strict = ("--eagle3-on-fault", "error")
    failure = launch.failing(*flags(target, head), *strict, env=broken("launch"))
    assert failure.status == 1 and "cannot be checked" in failure.log
    assert_said_once(failure.log, "launch")


@pytest.mark.parametrize("name", ["cpu", pytest.param("cpu_speculation", marks=pytest.mark.slow)])
def test_a_cpu_launch_without_its_tier_stops_with_the_reason(launch, target, head, name):
    failure = launch.failing(*flags(target, head), env=broken(name))
    assert failure.status == 1 and "needs the CPU platform's tier" in failure.log
    assert_said_once(failure.log, name)


@pytest.mark.slow
def test_a_plain_cpu_server_needs_no_speculation_operators(launch, target):
    with launch(*flags(target), env=broken("cpu_speculation")) as server:
        assert_lossless(server, target)
