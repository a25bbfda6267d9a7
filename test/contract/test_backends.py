"""Our table of attention backends, and our choice from it, against SGLang on faked GPUs."""

from dataclasses import replace
from importlib.metadata import version

import pytest

from sgl_eagle3.check import Launch
from sgl_eagle3.check.backend_table import BACKENDS, Device, Needs, obstacle, upstream_default
from sgl_eagle3.check.backends import changed_arguments
from sgl_eagle3.launch.settings import USUAL_KERNELS
from support import real_backends, sglang_gates
from support.gpu_launches import (
    BLOCKS,
    DECODE,
    DETERMINISTIC,
    DRAFT,
    KV,
    ON_POLICY,
    PREFILL,
    REJECTION,
    SHARED,
    TARGETS,
    TREE,
    WINDOW,
    Case,
    differences,
    every_case,
    pairwise_cases,
    sampled_and_whole,
)

pytestmark = pytest.mark.both_versions


VERSION = tuple(map(int, version("sglang").split(".")[:3]))
GENERATIONS = ("8.0", "9.0", "10.0", "11.0", "12.0", "gfx942")
MIXED = ("8.0 9.0", "9.0 10.0")
ADAPTIVE, DRAFT_WINDOW = "--speculative-adaptive", "--speculative-draft-window-size"
USER_FLAGS = [
    (),
    *((SHARED, name) for name in ("triton", "fa3", "fa4", "trtllm_mha", "flashinfer", "aiter")),
    (SHARED, "torch_native"),
    (PREFILL, "flashinfer"),
    (DECODE, "trtllm_mha"),
    (PREFILL, "triton", DECODE, "trtllm_mha"),
    (PREFILL, "fa4", DECODE, "triton"),
    (DRAFT, "trtllm_mha"),
    (DETERMINISTIC,),
    ON_POLICY,
    (KV, "fp8_e5m2"),
    (BLOCKS,),
    (DRAFT_WINDOW, WINDOW),
    (ADAPTIVE,),
]
# SGLang lets these start on any vendor's GPU, and fails only when their kernels are called.
UNGATED = {
    "cuda": {"aiter", "intel_amx"},
    "rocm": {"fa3", "fa4", "flashinfer", "intel_amx"},
}
# Why we may change the backend of a launch that SGLang's gates let through.
UNGATED_FAULTS = (
    *(
        "does not run on",
        "has no kernel for",
        "cannot draft with a window",
        "verify a tree rightly",
    ),
    *("cannot verify a tree", "cannot read an fp8_e5m2", "dtype of the sinks", "sinks in float32"),
)


def needs_of(case):
    sinks, deterministic = case.target == "gpt_oss", DETERMINISTIC in case.flags
    shape = (case.topk or 1) > 1, case.page_size or 1
    return Needs(sinks, sinks, *shape, deterministic, case.given(KV) or "auto")


def suits(name, needs, gpus):
    return obstacle(name, needs, frozenset(map(Device.parse, gpus.split())), USUAL_KERNELS) is None


def as_flags(arguments):
    return tuple(w for name, v in arguments.items() for w in (f"--{name.replace('_', '-')}", v))


@sampled_and_whole
def test_the_table_allows_what_sglang_allows(resolve, cases):
    kinds = [
        Case("gpt_oss"),
        *(Case("llama", *shape) for shape in [(1, None), (4, None), (4, 64)]),
        *(Case(flags=flags) for flags in [(DETERMINISTIC,), (KV, "fp8_e4m3"), (KV, "fp8_e5m2")]),
    ]
    launches = [
        replace(kinds[row.target], gpus=row.gpus, flags=(*kinds[row.target].flags, *row.flags))
        for row in cases(
            gpus=GENERATIONS, target=range(len(kinds)), flags=[(SHARED, name) for name in BACKENDS]
        )
        if row.given(SHARED) not in UNGATED[Device.parse(row.gpus).vendor]
    ]
    wrong = {
        case: outcome.refusal or f"served by {outcome.backends}"
        for case, outcome in resolve(launches, plugin=False).items()
        if suits(case.given(SHARED), needs_of(case), case.gpus)
        != (not outcome.refusal and outcome.backends[0] == case.given(SHARED))
    }
    assert wrong == {}


def test_the_table_knows_who_may_serve_gpt_oss(host, resolve):
    names = host.run("9.0", sglang_gates.backend_names, plugin=False)
    launches = [Case("gpt_oss", flags=(SHARED, name)) for name in names]
    allowed = {
        case.given(SHARED)
        for case, outcome in resolve(launches, plugin=False).items()
        if "GptOssForCausalLM requires" not in (outcome.refusal or "")
    }
    assert allowed == {name for name in names if suits(name, Needs(sinks=True), gpus="")}


@sampled_and_whole
def test_we_know_sglangs_defaults(resolve, cases):
    values = {"gpus": GENERATIONS + MIXED, "target": list(TARGETS), "topk": (None, 1, 4)}
    launches = cases(**values, page_size=(None, 64), flags=[(), (DETERMINISTIC,)])
    # Most of the rule is about these three together.
    launches += every_case(gpus=("9.0", "10.0"), target=("llama", "phi3"), topk=(None, 1, 4))
    for case, outcome in resolve(launches, plugin=False).items():
        launch = Launch(
            gpus=tuple(case.gpus.split()),
            speculative_eagle_topk=case.topk,
            page_size=case.page_size,
            enable_deterministic_inference=DETERMINISTIC in case.flags,
            sglang_version=VERSION,
        )
        *_, head_dim = TARGETS[case.target]
        expected = upstream_default(launch, sinks=case.target == "gpt_oss", head_dim=head_dim)
        assert outcome["attention_backend"] == expected, case


@pytest.fixture(
    scope="module", params=[pairwise_cases, pytest.param(every_case, marks=pytest.mark.slow)]
)
def launches(request, resolve):
    """Each case's outcome with the plugin, and without it."""
    values = {"gpus": GENERATIONS + MIXED, "target": list(TARGETS), "topk": (None, 1, 4)}
    values |= {"page_size": (None, 64), "flags": USER_FLAGS}
    heads = ("96 wide", "windowed", "recommending")
    if request.param is every_case:
        cases = every_case(**values) + every_case(**values | {"flags": [()], "head": heads})
    else:
        cases = pairwise_cases(**values, head=("sound", *heads))
    ours, stock = resolve(cases, plugin=True), resolve(cases, plugin=False)
    return {case: (ours[case], stock[case]) for case in cases}


def test_every_difference_from_stock_has_a_finding(launches, resolve):
    """Stock must arrive at our arguments, given only the flags that our findings stand for."""
    told = {}
    for case, (ours, _) in launches.items():
        flags = {}
        if {"repaired[backend]", "repaired[backend-sinks]"} & set(ours.findings):
            flags = changed_arguments(ours.status.plan)
        is_recommended = case.head == "recommending" and case.topk is None
        if {"repaired[tree]", "repaired[tree-window]"} & set(ours.findings) or is_recommended:
            # A tree in the flags would move SGLang's default, which the next test holds us to.
            named = (*TREE, "attention_backend", "decode_attention_backend")
            flags |= {name: ours[name] for name in named if ours[name] is not None}
        rejects = (
            "repaired[greedy-verify]" in ours.findings
            and ours["speculative_use_rejection_sampling"]
        )
        if not ours.refusal and (flags or rejects):
            # SGLang drops this flag for a tree, so it stays dropped when we make that a chain.
            typed = () if case.flags == (ADAPTIVE,) and case.topk == 4 else case.flags
            told[case] = replace(case, flags=typed + as_flags(flags) + (REJECTION,) * rejects)
    second_tries = resolve(list(told.values()), plugin=False)
    unexplained = {
        case: found
        for case, (ours, stock) in launches.items()
        if not ours.refusal
        and (found := differences(ours, second_tries.get(told.get(case), stock)))
    }
    assert unexplained == {}
    assert 0 < len(told) < len(launches)


def test_a_launch_that_stock_can_serve_keeps_its_backends(launches):
    moved = {
        case: (stock.backends, ours.backends, reasons)
        for case, (ours, stock) in launches.items()
        if not stock.refusal and ours.backends != stock.backends
        for reasons in [" ".join(finding.message for finding in ours.status.findings)]
        if not any(fault in reasons for fault in UNGATED_FAULTS)
    }
    assert moved == {}


def test_sglang_accepts_our_choice(launches):
    assert {case: ours.refusal for case, (ours, _) in launches.items() if ours.refusal} == {}
    for case, (ours, _) in launches.items():
        assert ours["speculative_algorithm"] == "EAGLE3" and ours.status.plan, case
        served = replace(case, topk=ours["speculative_eagle_topk"], page_size=ours["page_size"])
        needs = replace(needs_of(served), head_dim=TARGETS[case.target][-1])
        drafting = replace(needs, sinks=False, deterministic=False)
        drafting = replace(drafting, head_dim=ours.status.plan.head_dim)
        prefill, decode, draft = ours.backends
        assert suits(prefill, needs, case.gpus) and suits(decode, needs, case.gpus), case
        assert suits(draft, drafting, case.gpus), case
        assert ours.status.plan.attention_backend == ours["attention_backend"], case


@sampled_and_whole
def test_the_drafts_real_backends_can_be_built(host, root, cases):
    names = ("triton", "fa3", "fa4", "trtllm_mha", "flashinfer")
    launches = cases(
        gpus=("8.0", "9.0", "10.0", "12.0"),
        target=("llama", "qwen3_vl"),
        topk=(None, 1, 4),
        head=("sound", "windowed"),
        flags=[(), (DRAFT_WINDOW, WINDOW), *((SHARED, name) for name in names)],
    )
    # A fault here takes a window, a backend and a GPU that runs it.
    launches += every_case(head=["windowed"], flags=[(SHARED, name) for name in names])
    built = {}
    for gpus in {case.gpus for case in launches}:
        batch = [case for case in launches if case.gpus == gpus]
        commands = [case.command(root) for case in batch]
        found = host.run(gpus, real_backends.build_all, commands, plugin=True)
        built.update(zip(batch, found, strict=True))
    assert {case: error for case, (_, error) in built.items() if error} == {}
    assert len({classes for classes, _ in built.values()}) >= 4  # fa3 and fa4 share theirs


@pytest.mark.parametrize("name", ["flashinfer", "trtllm_mha"])
def test_on_stock_these_draft_with_a_window_only_from_1_0_1(host, root, name):
    command = Case(flags=(SHARED, name, DRAFT_WINDOW, WINDOW)).command(root)
    [(_, error)] = host.run("9.0", real_backends.build_all, [command], plugin=False)
    assert ("num_wrappers == 1" in error) if VERSION < (1, 0, 1) else error is None


def test_the_ranks_gpus_count_and_so_does_the_first(resolve):
    placements = {
        ("--tp-size", 1): "fa3",
        ("--tp-size", 2): "triton",
        ("--tp-size", 1, "--dp-size", 2): "triton",
        ("--tp-size", 2, "--gpu-id-step", 2): "fa3",
        ("--tp-size", 2, "--nnodes", 2, "--dist-init-addr", "127.0.0.1:1"): "fa3",
        ("--tp-size", 1, "--base-gpu-id", 2): "fa3",
        ("--tp-size", 1, "--base-gpu-id", 1): "triton",
    }
    cases = every_case(gpus=["9.0 10.0 9.0"], target=["gpt_oss"], flags=placements)
    chosen = [outcome["attention_backend"] for outcome in resolve(cases, plugin=True).values()]
    assert chosen == list(placements.values())


def test_like_gpus_are_identified_without_initialising_cuda(host):
    assert host.run("10.3 10.3", sglang_gates.gpus_without_cuda, plugin=False) == ("10.3", "10.3")
