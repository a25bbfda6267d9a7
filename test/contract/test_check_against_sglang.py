"""The same launches, put to `check` and to the installed SGLang's resolution on faked GPUs."""

from collections import Counter
from dataclasses import replace
from importlib.metadata import version

import pytest

from sgl_eagle3.check import check
from support import exactness, sglang_gates
from support.checkpoints import labels
from support.gpu_launches import SHARED, Case, differences

pytestmark = pytest.mark.both_versions

VERSION = tuple(map(int, version("sglang").split(".")[:3]))
GPUS = ("8.0", "9.0", "10.0", "12.0", "gfx942")
REFUSED, STOP = "error[sglang-refuses]", ("--eagle3-on-fault", "error")
LORA = ("--enable-lora", "--max-lora-rank", 8, "--lora-target-modules", "all")
HICACHE, UNIFIED = "--enable-hierarchical-cache", "--enable-unified-memory"
ADAPTIVE, REJECTION = "--speculative-adaptive", "--speculative-use-rejection-sampling"
# Each takes more than one flag, or is refused only after SGLang's resolution.
COMBINATIONS = [
    Case(flags=(*LORA, ADAPTIVE)),
    Case(flags=(ADAPTIVE, "--speculative-num-steps", 4)),
    Case(flags=(REJECTION, "--speculative-accept-threshold-acc", 0.5)),
    Case("gpt_oss", flags=(UNIFIED, HICACHE, SHARED, "triton")),
    Case("deepseek", flags=("--tp-size", 2, "--dcp-size", 2, HICACHE), gpus="9.0 9.0"),
]


@pytest.fixture(scope="module")
def serve(host, root):
    def serve(cases, *, plugin=True, speculates=True, missing=None):
        outcomes = {}
        for gpus in {case.gpus for case in cases}:
            batch = [case for case in dict.fromkeys(cases) if case.gpus == gpus]
            launches = [(case.command(root, speculates), case.variables) for case in batch]
            found = host.run(gpus, sglang_gates.validated, launches, missing, plugin=plugin)
            outcomes.update(zip(batch, found, strict=True))
        return {case: outcomes[case] for case in cases}

    return serve


@pytest.fixture(scope="module", params=[60, pytest.param(1000, marks=pytest.mark.slow)])
def generated(request, serve):
    """Those that SGLang starts."""
    outcomes = serve(exactness.generated_cases(request.param, GPUS, seed=1))
    started = {case: outcome for case, outcome in outcomes.items() if not outcome.refusal}
    assert len(started) > 0.75 * len(outcomes)
    return started


def test_no_server_is_inexact(generated):
    kinds = Counter()
    for case, outcome in generated.items():
        if outcome["speculative_algorithm"] is None:
            continue
        faults = exactness.faults(case, outcome, VERSION, has_our_worker=bool(outcome.status))
        assert faults == [], case
        if outcome.status:
            is_told = "warning[replies-differ]" in outcome.findings
            assert is_told == exactness.changes_replies_by_choice(case), case
        kinds[bool(outcome.status and outcome.status.plan)] += 1
    assert kinds[True] > 0.6 * len(generated) and kinds[False] > 2


def test_check_and_the_server_give_the_same_findings(generated, root):
    compared, different = 0, {}
    for case, outcome in generated.items():
        report = check(*case.as_checked(root, VERSION))
        if report.skipped:  # the server knows more
            continue
        if report.plan is None:  # each may have got further before it gave up
            assert outcome["speculative_algorithm"] is None, case
            continue
        compared += 1
        ours, theirs = set(report.findings), set(outcome.status.findings)
        if ours != theirs or report.plan.tree != outcome.status.plan.tree:
            different[case] = [finding.render() for finding in ours ^ theirs]
    assert different == {} and compared > 0.4 * len(generated)


def refused_only_with_speculation(serve, cases):
    refused = [case for case, outcome in serve(cases, plugin=False).items() if outcome.refusal]
    plain = serve(refused, plugin=False, speculates=False)
    return {case for case in refused if not plain[case].refusal}, set(refused)


def assert_check_foretells_refusals(serve, root, cases):
    """What SGLang refuses for speculation's sake is repaired or foretold, and nothing else is."""
    for_speculation, refused = refused_only_with_speculation(serve, cases)
    served, wrong = serve(list(for_speculation)), {}
    for case in cases:
        if case in refused and case not in for_speculation:
            continue
        report = check(*case.as_checked(root, VERSION))
        if case in for_speculation:
            outcome = served[case]
            is_plain = outcome["speculative_algorithm"] is None
            is_told = report.verdict == "unusable" or "warning[not-checked]" in labels(report)
            is_stopped = outcome.refusal == "SystemExit(1)"  # as under disaggregation
            if outcome.refusal and not is_stopped or (is_plain or is_stopped) and not is_told:
                wrong[case] = outcome.refusal or outcome.status and outcome.status.findings[-1]
        elif REFUSED in labels(report):
            wrong[case] = "SGLang takes it"
    assert not wrong, "\n".join(f"{case.flags}: {why!r}" for case, why in wrong.items())
    return for_speculation


def test_check_foretells_what_sglang_refuses_near_speculation(host, serve, root):
    flags = host.run("9.0", sglang_gates.flags_beside_speculation, plugin=False)
    cases = [Case(flags=each) for each in flags]
    found = assert_check_foretells_refusals(serve, root, cases + COMBINATIONS)
    assert found >= {Case(flags=("--enable-lmcache",)), Case(flags=(UNIFIED,)), *COMBINATIONS}


def test_a_tree_that_sglangs_own_backend_refuses_is_served_as_a_chain(serve):
    case = Case("deepseek", 4, gpus="10.0")
    ours, stock = (serve([case], plugin=plugin)[case] for plugin in (True, False))
    assert "page_size > 1" in stock.refusal
    assert (ours.refusal, ours["speculative_eagle_topk"], ours.findings) == (
        None,
        1,
        ["repaired[tree]"],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "base",
    [
        Case(),
        Case("qwen3_moe", 4, gpus="9.0 9.0"),
        Case("gpt_oss", flags=(ADAPTIVE,)),
        Case("deepseek", 4, gpus="10.0 10.0"),
    ],
    ids=lambda case: case.target,
)
def test_check_foretells_what_sglang_refuses_of_all_its_flags(host, serve, root, base):
    flags = host.run("9.0", sglang_gates.flag_settings, plugin=False)
    cases = [replace(base, flags=base.flags + each) for each in flags]
    assert assert_check_foretells_refusals(serve, root, cases)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [(("--enable-lmcache",), "LMCache"), ((*LORA, ADAPTIVE), "LoRA with EAGLE")],
    ids=["in resolution", "after it"],
)
def test_a_refused_launch_is_the_plain_one_and_has_sglangs_reason(serve, flags, reason):
    case, stopping = Case(flags=flags), Case(flags=(*flags, *STOP))
    ours, stopped = serve([case, stopping]).values()
    [plain] = serve(
        [Case(flags=tuple(f for f in flags if f != ADAPTIVE))], plugin=False, speculates=False
    ).values()
    public = [name for name in differences(ours, plain) if not name.startswith("_")]
    assert (ours.refusal, public, ours.status.mode, ours.findings) == (None, [], "plain", [REFUSED])
    assert reason in ours.status.findings[0].message
    assert stopped.refusal == "SystemExit(1)"


def test_a_launch_that_is_wrong_without_speculation_too_gets_sglangs_own_error(serve):
    case = Case(flags=("--chunked-prefill-size", 100, "--page-size", 64))
    ours, stock = (serve([case], plugin=plugin)[case] for plugin in (True, False))
    assert stock.refusal and ours.refusal == stock.refusal


@pytest.mark.parametrize("flags", [(), ("--load-format", "dummy"), ("--enable-multi-layer-eagle",)])
def test_without_a_correction_the_server_is_plain(serve, flags):
    ours, stopped = serve(
        [Case(flags=flags), Case(flags=flags + STOP)], missing="corrections"
    ).values()
    assert (ours.refusal, ours["speculative_algorithm"]) == (None, None)
    assert stopped.refusal == "SystemExit(1)"
    # Ranks vote wherever they have a status, and those of multi-layer EAGLE cannot.
    assert (ours.status is None) == ("--enable-multi-layer-eagle" in flags)


def test_eagle3_as_a_way_to_tap_without_a_draft_is_sglangs_alone(host, root):
    command = [*Case().command(root, speculates=False), "--speculative-algorithm", "EAGLE3"]
    launches = [([*command, "--enable-return-aux-hidden-states"], ())]
    [ours], [stock] = (host.run("9.0", sglang_gates.validated, launches, plugin=p) for p in (1, 0))
    assert (ours.refusal, ours.status, differences(ours, stock)) == (stock.refusal, None, {})
