"""What lookup and the governor change in a launch's arguments, on faked GPUs."""

import json
from pathlib import Path

import pytest

from sgl_eagle3.cli.main import main
from support import sglang_gates
from support.gpu_launches import (
    BLOCKS,
    BOTH_ON,
    DETERMINISTIC,
    GOVERNOR,
    LATENT,
    ON_POLICY,
    PATHS,
    REJECTION,
    SHARED,
    Case,
    differences,
    every_case,
)

CHAIN = ("--speculative-num-steps", 3, "--speculative-eagle-topk", 1)
NO_GRAPHS = ("--cuda-graph-backend-decode", "disabled")

pytestmark = pytest.mark.both_versions


@pytest.fixture(scope="module")
def sized(host, tmp_path_factory):
    """The outcome for a target with Llama 3's context, and with weights of so many GiB."""

    def sized(*flags, gib=16, config=None, is_mtp=False):
        command = Case().command(tmp_path_factory.mktemp("sized"))
        target = Path(command[1])
        values = json.loads((target / "config.json").read_text())
        values |= {"max_position_embeddings": 2**17} | (config or {})
        (target / "config.json").write_text(json.dumps(values))
        index = {"metadata": {"total_size": gib << 30}, "weight_map": {"a": "model.safetensors"}}
        (target / "model.safetensors.index.json").write_text(json.dumps(index))
        if is_mtp:
            command = [*command[:2], *command[4:], "--speculative-algorithm", "NEXTN"]
        [outcome] = host.run("9.0", sglang_gates.outcomes, [[*command, *flags]], plugin=True)
        assert not outcome.refusal and "warning[check-failed]" not in outcome.findings
        return outcome

    return sized


def test_lookup_and_the_governor_go_by_the_final_arguments(resolve):
    flags = [(), (BLOCKS,), (REJECTION,), (DETERMINISTIC,), ON_POLICY]
    cases = every_case(gpus=("9.0", "gfx942"), topk=[None], flags=[BOTH_ON + f for f in flags])
    for case, outcome in resolve(cases, plugin=True).items():
        can_run = case.flags == BOTH_ON
        assert can_run != (
            outcome["speculative_use_rejection_sampling"]
            or outcome["enable_deterministic_inference"]
        )
        assert (outcome.refusal, outcome.status.lookup, outcome.status.governor) == (
            None,
            can_run,
            can_run,
        ), case
        assert outcome.findings.count("warning[not-steered]") == (0 if can_run else 2), case


def test_the_governors_reserve_grows_with_the_context_and_leaves_a_kv_pool(sized):
    def gib_reserved(*flags, **target):
        usual, governed = (sized(*flags, *more, **target) for more in ((), GOVERNOR))
        return 80 * (usual["mem_fraction_static"] - governed["mem_fraction_static"])

    fixed = ("--max-running-requests", 256, SHARED, "triton")
    assert 3 < gib_reserved(*fixed, "--context-length", 2048) < 3.5
    # Triton's indices and masks for the sizes 0/1, 1/2 and 2/3 take 118 bytes a token.
    assert 3 + 118 * 256 * 2**17 / 2**30 < gib_reserved(*fixed) < 8
    assert 0 < gib_reserved(*fixed, gib=64) < 1.5
    assert gib_reserved("--mem-fraction-static", 0.75) == 0
    assert 3 < gib_reserved(*fixed, "--quantization", "fp8", gib=80) < 8
    assert 1.4 < gib_reserved(*fixed, *NO_GRAPHS) < 1.6  # an attention backend for each size


def test_the_governor_lifts_the_cap_as_far_as_graphs_and_memory_go(sized):
    def cap(*flags, **target):
        return sized(*flags, **target)["max_running_requests"]

    assert cap(*GOVERNOR) == cap(*GOVERNOR, is_mtp=True) == 256
    assert cap(*GOVERNOR, "--mem-fraction-static", 0.6) == 256
    assert cap(*GOVERNOR, "--cuda-graph-max-bs-decode", 96) == 96
    assert 48 < cap(*GOVERNOR, gib=44) < 256
    assert cap(*GOVERNOR, "--max-running-requests", 48) == cap(*GOVERNOR, *NO_GRAPHS) == 48
    assert cap() == cap(*GOVERNOR, DETERMINISTIC) == cap(*GOVERNOR, gib=64) == 48
    assert cap(*GOVERNOR, "--mem-fraction-static", 0.9) == 48


def test_the_cap_rises_only_as_far_as_states_and_experts_buffers_go(sized):
    def cap(*flags, **config):
        outcome = sized(*GOVERNOR, "--context-length", 4096, *flags, config=config, is_mtp=True)
        return outcome["max_running_requests"]

    recurrent = {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"]}
    recurrent["full_attention_interval"] = 4
    small, large = (cap(**recurrent, num_hidden_layers=layers) for layers in (4, 48))
    assert 48 < large < small == 256

    windowed = {"architectures": ["GptOssForCausalLM"], "sliding_window": 2**14, "head_dim": 128}
    windowed |= {"num_hidden_layers": 8, "layer_types": ["sliding_attention", "full_attention"] * 4}
    assert 48 < cap("--disable-radix-cache", **windowed) < cap(**windowed) == 256

    # Four ranks dispatch 128 tokens each, and a request has four.
    assert cap("--tp-size", 4, "--moe-a2a-backend", "deepep", *CHAIN) == 128


def test_an_mtp_launch_is_ours_only_while_it_is_steered(sized):
    status = sized(*BOTH_ON, is_mtp=True).status
    assert (status.lookup, status.governor, status.plan) == (True, True, None)
    assert sized(is_mtp=True).status is None
    # SGLang itself turns on multi-layer EAGLE for this model, after the check.
    layered = {"config": {"architectures": ["GigaChat35ForCausalLM"], **LATENT}, "is_mtp": True}
    eagle = ("--speculative-algorithm", "EAGLE")
    ours, usual = sized(*eagle, *BOTH_ON, **layered), sized(*eagle, **layered)
    assert ours.status is None and differences(ours, usual).keys() <= PATHS


def test_a_blank_head_opts_in_to_lookup_and_the_governor(host, tmp_path):
    command = Case(topk=None).command(tmp_path)
    assert main(["init", str(command[1]), "--out", str(tmp_path / "blank")]) == 0
    blank = [*command[:3], tmp_path / "blank", *command[4:]]
    commands = [blank, [*blank, *BOTH_ON], [*blank, "--eagle3-lookup", "off"], command]
    outcomes = host.run("9.0", sglang_gates.outcomes, commands, plugin=True)
    steering = [(each.status.lookup, each.status.governor) for each in outcomes]
    assert steering == [(True, True), (True, True), (False, True), (False, False)]
    assert differences(*outcomes[:2]).keys() <= {"eagle3_lookup", "eagle3_governor"}
