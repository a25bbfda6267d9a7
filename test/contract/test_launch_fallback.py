"""What a bad head, or a fault in our own hook, makes of a launch on faked GPUs."""

from dataclasses import replace

import pytest

from support import sglang_gates
from support.gpu_launches import (
    BLOCKS,
    Case,
    differences,
)

pytestmark = pytest.mark.both_versions


def test_a_bad_head_gives_a_plain_server_whatever_the_speculative_flags(host, root, resolve):
    flags = host.run("9.0", sglang_gates.speculative_flags, plugin=False)
    flags = [flag for flag in flags if "--speculative-draft-model-path" not in flag]
    # With a format that we cannot read, nobody knows that the head is bad.
    flags.remove(next(flag for flag in flags if "--speculative-draft-load-format" in flag))
    cases = [Case(head="misfit", flags=flag) for flag in flags]
    command = [*cases[0].command(root)[:2], "--random-seed", 0]
    [plain] = host.run("9.0", sglang_gates.outcomes, [command], plugin=False)
    assert (BLOCKS,) in flags
    for case, outcome in resolve(cases, plugin=True).items():
        public = [name for name in differences(outcome, plain) if not name.startswith("_")]
        assert (outcome.refusal, public, outcome.status.mode) == (None, [], "plain"), case


@pytest.mark.parametrize("algorithm", ["EAGLE", "NEXTN"])
def test_a_misfit_launched_as_another_algorithm_falls_back_or_stops(resolve, algorithm):
    case = Case(head="misfit", flags=("--speculative-algorithm", algorithm))
    stopping = replace(case, flags=(*case.flags, "--eagle3-on-fault", "error"))
    plain, stopped = resolve([case, stopping], plugin=True).values()
    assert plain["speculative_algorithm"] is None and "error[fc-width]" in plain.findings
    assert stopped.refusal == "SystemExit(1)"


@pytest.mark.parametrize(
    ("broken", "feature"),
    [
        ("check.steers", "--eagle3-governor"),
        ("resolved.steers", "--eagle3-lookup"),
    ],
)
def test_a_fault_in_our_hook_passes_the_launch_through(resolve, broken, feature):
    [stock] = resolve([Case()], plugin=False).values()
    broken = f"sgl_eagle3_srt.launch.{broken}"
    case = Case(flags=(feature, "on", "--eagle3-on-fault", "error"))
    [ours] = resolve([case], plugin=True, broken=broken).values()
    assert ours.status.stops_on_fault  # so a later fault of the head's still ends the server
    assert (ours.refusal, differences(ours, stock)) == (None, {})
    assert ours.findings == ["warning[check-failed]"]
    assert not ours.status.lookup and not ours.status.governor


@pytest.mark.parametrize("broken", ["arguments.local_gpus", "resolved.exact_arguments"])
def test_a_fault_that_leaves_exactness_open_leaves_a_plain_server(resolve, broken):
    cases = [Case("gpt_oss", 4, flags=flags) for flags in ((), ("--eagle3-on-fault", "error"))]
    ours, stopped = resolve(cases, plugin=True, broken=f"sgl_eagle3_srt.launch.{broken}").values()
    assert (ours.refusal, ours["speculative_algorithm"]) == (None, None)
    assert ours.findings[-1] == "error[check-failed]"
    assert stopped.refusal == "SystemExit(1)"
