"""Our backend table and launch hook, against the installed SGLang on faked GPUs."""

import contextlib
import itertools
from importlib.metadata import version

import pytest

from sgl_eagle3.check.backend_table import BACKENDS, Device, Needs, obstacle, upstream_default
from sgl_eagle3.check.launch import USUAL_KERNELS
from support import sglang_gates
from support.checkpoints import TARGET, Pair
from support.fake_gpus import FakeGpuHost

pytestmark = pytest.mark.both_versions

GENERATIONS = ("8.0", "9.0", "10.0", "11.0", "12.0", "gfx942")
MIXED = ("8.0 9.0", "9.0 10.0")
FAMILIES = {"gpt_oss": "GptOssForCausalLM", "llama": "LlamaForCausalLM"}
SHARED, DRAFT = "--attention-backend", "--speculative-draft-attention-backend"
PREFILL, DECODE = "--prefill-attention-backend", "--decode-attention-backend"
DETERMINISTIC, KV = "--enable-deterministic-inference", "--kv-cache-dtype"
# SGLang lets these start on any vendor's GPU, and fails only when their kernels are called.
UNGATED = {
    "cuda": {"aiter", "intel_amx"},
    "rocm": {"fa3", "fa4", "flashinfer", "intel_amx"},
}


@pytest.fixture(scope="module")
def host():
    with contextlib.closing(FakeGpuHost()) as fake:
        yield fake


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    """`command(family, topk, page size, *flags)`: a launch's flags. None leaves one out."""
    paths = {}
    for family, architecture in FAMILIES.items():
        pair = Pair.sound(tmp_path_factory.mktemp(family))
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
        pair.target = TARGET | heads | {"architectures": [architecture], "model_type": family}
        paths[family] = pair.write().paths

    def command(family, topk, page_size, *flags):
        target, head = paths[family]
        words = ["--model-path", target, "--speculative-draft-model-path", head]
        words += ["--speculative-algorithm", "EAGLE3", *flags]
        if topk:
            words += ["--speculative-num-steps", 3, "--speculative-eagle-topk", topk]
            words += ["--speculative-num-draft-tokens", 4]
        return words + (["--page-size", page_size] if page_size else [])

    return command


@pytest.fixture(scope="module")
def resolve(host, command):
    """Maps each launch to its outcome, with one rank for each GPU."""

    def resolve(gpus, launches, *, plugin):
        ranks = ("--tp-size", len(gpus.split()))
        commands = [command(*launch, *ranks) for launch in launches]
        outcomes = host.run(gpus, sglang_gates.outcomes, commands, plugin=plugin)
        return dict(zip(launches, outcomes, strict=True))

    return resolve


def needs_of(family, topk, page_size, *flags):
    sinks = family == "gpt_oss"
    kv_dtype = flags[flags.index(KV) + 1] if KV in flags else "auto"
    return Needs(sinks, sinks, (topk or 1) > 1, page_size or 1, DETERMINISTIC in flags, kv_dtype)


def suits(name, needs, gpus):
    return obstacle(name, needs, frozenset(map(Device.parse, gpus.split())), USUAL_KERNELS) is None


@pytest.mark.parametrize("gpu", GENERATIONS)
def test_the_table_allows_what_sglang_allows(resolve, gpu):
    cases = [
        ("gpt_oss", 1, None),
        *(("llama", *tree) for tree in [(1, None), (4, None), (4, 64)]),
        ("llama", 1, None, DETERMINISTIC),
        *(("llama", 1, None, KV, dtype) for dtype in ("fp8_e4m3", "fp8_e5m2")),
    ]
    names = BACKENDS.keys() - UNGATED[Device.parse(gpu).vendor]
    launches = [(*case, SHARED, name) for case in cases for name in sorted(names)]
    differences = {
        launch: outcome.refusal or f"served by {outcome.prefill}"
        for launch, outcome in resolve(gpu, launches, plugin=False).items()
        if suits(launch[-1], needs_of(*launch), gpu) != (outcome.prefill == launch[-1])
    }
    assert differences == {}


def test_the_table_knows_who_may_serve_gpt_oss(host, resolve):
    names = host.run("9.0", sglang_gates.backend_names, plugin=False)
    launches = [("gpt_oss", 1, None, SHARED, name) for name in names]
    allowed = {
        launch[-1]
        for launch, outcome in resolve("9.0", launches, plugin=False).items()
        if "GptOssForCausalLM requires" not in (outcome.refusal or "")
    }
    assert allowed == {name for name in names if suits(name, Needs(sinks=True), gpus="")}


@pytest.mark.parametrize("gpu", GENERATIONS)
def test_we_know_sglangs_defaults(resolve, gpu):
    launches = [
        *itertools.product(FAMILIES, (None, 1, 4), (None, 64)),
        *((family, 1, None, DETERMINISTIC) for family in FAMILIES),
    ]
    for launch, outcome in resolve(gpu, launches, plugin=False).items():
        needs, topk = needs_of(*launch), launch[1]
        plain_chain = not needs.tree and needs.page_size == 1
        expected = upstream_default(Device.parse(gpu), needs, plain_chain, topk is not None)
        if (gpu, expected) == ("gfx942", "fa3") and version("sglang") != "0.5.23":
            expected = "triton"  # as we pick on ROCm; 0.5.23 picks fa3 even there
        assert outcome.shared == expected, launch


@pytest.mark.parametrize("gpus", GENERATIONS + MIXED)
def test_sglang_accepts_our_choice(resolve, gpus):
    asked = ("triton", "fa3", "fa4", "trtllm_mha", "flashinfer", "aiter", "torch_native")
    user_flags = [
        (),
        *((SHARED, name) for name in asked),
        (PREFILL, "flashinfer"),
        (DECODE, "trtllm_mha"),
        (PREFILL, "triton", DECODE, "trtllm_mha"),
        (DRAFT, "trtllm_mha"),
        (DETERMINISTIC,),
        (KV, "fp8_e5m2"),
    ]
    shapes = itertools.product(FAMILIES, (1, 4), (None, 64))
    launches = [(*shape, *flags) for shape in shapes for flags in user_flags]
    launches += [(family, None, None, *flags) for family in FAMILIES for flags in user_flags]
    outcomes = resolve(gpus, launches, plugin=True)

    assert {launch: found.refusal for launch, found in outcomes.items() if found.refusal} == {}
    for launch, outcome in outcomes.items():
        family, topk, _, *flags = launch
        assert outcome.topk and topk in (None, outcome.topk), launch  # it still speculates
        needs = needs_of(family, outcome.topk, outcome.page_size, *flags)
        assert suits(outcome.prefill, needs, gpus) and suits(outcome.decode, needs, gpus), launch
        drafting = Needs(tree=needs.tree, page_size=needs.page_size, kv_dtype=needs.kv_dtype)
        assert suits(outcome.draft, drafting, gpus), launch
        if SHARED in flags:
            kept = suits(flags[-1], needs_of(family, outcome.topk, launch[2]), gpus)
            assert (outcome.prefill == outcome.decode == flags[-1]) == kept, launch
            assert ("backend" in outcome.findings) != kept, launch


def test_the_ranks_gpus_count_and_so_does_the_first(host, command):
    placements = {
        ("--tp-size", 1): "fa3",
        ("--tp-size", 2): "triton",
        ("--dp-size", 2): "triton",
        ("--tp-size", 2, "--gpu-id-step", 2): "fa3",
        ("--tp-size", 2, "--nnodes", 2, "--dist-init-addr", "127.0.0.1:1"): "fa3",
        ("--base-gpu-id", 2): "fa3",
        ("--base-gpu-id", 1): "triton",
    }
    commands = [command("gpt_oss", 1, None, *flags) for flags in placements]
    outcomes = host.run("9.0 10.0 9.0", sglang_gates.outcomes, commands, plugin=True)
    assert [outcome.shared for outcome in outcomes] == list(placements.values())


def test_like_gpus_are_identified_without_initialising_cuda(host):
    assert host.run("10.3 10.3", sglang_gates.gpus_without_cuda, plugin=False) == ("10.3", "10.3")


@pytest.mark.parametrize(("switch", "corrected"), [("", False), ("1", True)])
def test_on_cuda_a_tree_is_corrected_or_warned_of(host, command, switch, corrected):
    flags = command("gpt_oss", 4, None)
    findings, is_corrected = host.run("9.0", sglang_gates.tree_window, flags, switch, plugin=True)
    assert (is_corrected, "tree-window" in findings) == (corrected, not corrected)


def test_cuda_gets_our_worker_and_runners(host, command):
    flags = command("gpt_oss", 4, None, SHARED, "triton")
    assert host.run("9.0", sglang_gates.classes_built, flags, plugin=True) == [
        "CudaSRTPlatform",
        "Eagle3Worker",
        "Eagle3DraftWorker",
        "Eagle3DraftGraphRunner",
        "Eagle3DraftExtendGraphRunner",
    ]
