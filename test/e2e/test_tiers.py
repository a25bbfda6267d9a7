"""A server on an SGLang that one tier does not fit. test_seams.py shows how that is found."""

import os
import subprocess
import sys

import pytest

from support import eagle
from support.eagle import GOVERNOR, LOOKUP, SWITCHING, TREE, assert_lossless, flags

# Without these the others have nothing to run on; each has a test of its own.
FOUNDATIONS = ("flags", "cpu", "launch", "reports", "corrections", "speculative")
# Each of these stands down with the tiers beside it.
BUILT_ON = {"cpu_adaptive": {"adaptive"}, "trainer": {"live"}}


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
    others = [name for name in leaves if name not in BUILT_ON]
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
@pytest.mark.parametrize("name", ["flags", "reports"])
def test_without_the_flags_or_the_report_the_head_is_still_guarded(launch, target, head, name):
    with launch(*flags(target, head), env=broken(name)) as server:
        eagle.assert_drafts_as(head, server)
        assert "sgl-eagle3: mode graph" in server.log
        assert_said_once(server.log, name)


@pytest.mark.parametrize("name", ["speculative", "corrections"])
def test_without_the_worker_or_a_correction_the_server_is_plain(launch, target, head, name):
    with launch(*flags(target, head), env=broken(name)) as server:
        assert_lossless(server, target)
        status = eagle.status(server)
        assert (status["mode"], eagle.codes(server)) == ("plain", ["not-exact"])
    assert name in status["findings"][0]["message"]
    assert_said_once(server.log, name)


def test_without_the_check_stock_eagle3_runs_unless_faults_are_errors(launch, target, head):
    with launch(*flags(target, head), *LOOKUP, env=broken("launch")) as server:
        eagle.assert_drafts_as(head, server)
        assert "EAGLE3 runs unchecked" in server.log
        assert_said_once(server.log, "launch")
    strict = ("--eagle3-on-fault", "error")
    failure = launch.failing(*flags(target, head), *strict, env=broken("launch"))
    assert failure.status == 1 and "cannot be checked" in failure.log
    assert_said_once(failure.log, "launch")


def test_a_cpu_launch_without_its_tier_stops_with_the_reason(launch, target, head):
    failure = launch.failing(*flags(target, head), env=broken("cpu"))
    assert failure.status == 1 and "needs the CPU platform's tier" in failure.log
    assert_said_once(failure.log, "cpu")


ON_AN_OLD_SGLANG = """
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args
from sgl_eagle3_srt.compat import tier

load_plugins()
print([name for name, is_on in tier.states.items() if is_on])
words = "--model-path dummy --speculative-algorithm EAGLE3 --eagle3-on-fault error"
prepare_server_args(words.split()).check_server_args()
"""


@pytest.mark.slow
def test_below_0_5_23_the_plugin_stays_out_or_stops(tmp_path):
    """The installed SGLang, under an older one's number."""
    (tmp_path / "sglang-0.5.22.dist-info").mkdir()
    (tmp_path / "sglang-0.5.22.dist-info" / "METADATA").write_text("Name: sglang\nVersion: 0.5.22")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    command, env = [sys.executable, "-c", ON_AN_OLD_SGLANG], os.environ | {"PYTHONPATH": path}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (run.returncode, run.stdout.splitlines()[-1]) == (1, "['flags']"), run.stderr
    assert run.stderr.count("SGLang 0.5.22 is not supported") == 1
    assert "cannot be checked" in run.stderr and "Traceback" not in run.stderr
