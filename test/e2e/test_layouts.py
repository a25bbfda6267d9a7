"""DP attention, disaggregation, pipeline stages and production flags, on real ranks."""

import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from sgl_eagle3.servers.server import reserved_port
from sgl_eagle3.testing.lossless import assert_first_choices
from support import eagle, tiny
from support.eagle import LOOKUP, TREE, assert_lossless, dp_attention, flags, statuses


def disaggregated(side, transfer):
    return ("--disaggregation-mode", side, "--disaggregation-transfer-backend", transfer)


@pytest.fixture(scope="module")
def moe(target_of):
    return target_of("qwen3_moe")


@pytest.fixture(scope="module")
def repaired(head_of, tmp_path_factory):
    """A head that stock SGLang cannot load, and the folder that holds it."""
    head = head_of("qwen3_moe", hidden_size=48, embedding="head")

    def undeclare(config):
        return tiny.without(config, "target_hidden_size") | {"max_position_embeddings": 16}

    return head, tiny.edited_copy(
        head.folder, tmp_path_factory.mktemp("edited") / "head", undeclare
    )


@pytest.mark.both_versions_when_slow
def test_under_dp_attention_a_repaired_head_drafts(launch, moe, repaired):
    head, folder = repaired
    with launch(*flags(moe, folder), *dp_attention(), *LOOKUP) as server:
        assert_lossless(server, moe)
        eagle.assert_drafts_as(head, server)  # one request at a time, so one rank idles
        assert [status["mode"] for status in statuses(server)] == ["graph", "graph"]
        assert set(eagle.codes(server)) == {"fc-width", "context", "not-steered"}


@pytest.mark.parametrize(
    ("fault", "mode"),
    [
        pytest.param("warm-up", "plain", marks=pytest.mark.both_versions_when_slow),
        pytest.param("nan", "plain", marks=pytest.mark.slow),
        pytest.param("extend-capture", "eager", marks=pytest.mark.slow),
    ],
)
def test_under_dp_attention_one_ranks_fault_moves_both(launch, moe, repaired, fault, mode):
    env = {"TEST_FAULT": f"{fault}:1"}
    with launch(*flags(moe, repaired[1]), *dp_attention(), env=env) as server:
        assert_lossless(server, moe)
        assert_lossless(server, moe, tiny.prompts(7), [12])
        assert [status["mode"] for status in statuses(server)] == [mode, mode]


@pytest.mark.slow
@pytest.mark.both_versions
def test_a_disaggregated_pair_serves_a_repaired_head(launch, moe, repaired):
    if subprocess.run([sys.executable, "-c", "import mooncake.engine"]).returncode:
        pytest.skip("needs libibverbs1, and the Mooncake that `make test-slow` installs")
    head, folder = repaired
    [prompt], settings = tiny.prompts(10), {"temperature": 0, "max_new_tokens": 60}
    with reserved_port() as port:
        both = (
            *flags(moe, folder),
            "--disaggregation-bootstrap-port",
            port,
            "--skip-server-warmup",
        )
        request = {"input_ids": prompt, "sampling_params": settings}
        request |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 1}
        with (
            launch(*both, *disaggregated("prefill", "mooncake_tcp")) as prefill,
            launch(*both, *disaggregated("decode", "mooncake_tcp")) as decode,
            ThreadPoolExecutor() as router,
        ):
            _, answer = router.map(lambda side: side.generate(**request), (prefill, decode))
            assert all("fc-width" in eagle.codes(side) for side in (prefill, decode))
    assert_first_choices(moe.model, prompt, answer["output_ids"])
    predicted = Counter(head.chain_rounds(prompt, answer["output_ids"], steps=3))
    assert max(predicted) > 1 and predicted <= Counter(eagle.histogram(answer))


@pytest.mark.parametrize("is_late", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_side_never_falls_back_alone(launch, target, head, tmp_path, is_late):
    launched = flags(target, head if is_late else tmp_path / "absent")
    failure = launch.failing(
        *launched, *disaggregated("decode", "fake"), env={"TEST_FAULT": "nan:0"}
    )
    assert "cannot fall back alone" in failure.log and "serving without" not in failure.log
    assert ("Load weight begin" in failure.log) == is_late


def test_pipeline_stages_are_refused_before_sglang_asserts(launch, target, head):
    failure = launch.failing(*flags(target, head), "--pp-size", 2, "--eagle3-on-fault", "error")
    assert "error[layout]" in failure.log and "Traceback" not in failure.log


@pytest.mark.both_versions_when_slow
def test_a_production_line_runs_on_the_cpu(launch, target_of, head_of):
    target = target_of("gpt_oss")
    production = (
        *("--attention-backend", "flashinfer", "--decode-attention-backend", "trtllm_mha"),
        *("--speculative-draft-attention-backend", "fa3", "--page-size", 64),
        *("--moe-runner-backend", "flashinfer_mxfp4", "--sampling-backend", "flashinfer"),
    )
    with launch(*flags(target, head_of("gpt_oss"), TREE), *production) as server:
        eagle.assert_head_drafts(server, target)
        assert eagle.codes(server) == ["backend"] * 5
        assert server.log.count("repaired[backend]") == 5


def test_so_does_a_plain_one(launch, target):
    with launch(*flags(target), "--attention-backend", "fa3") as server:
        assert_lossless(server, target)
        assert "fa3 does not run on a CPU" in server.log
