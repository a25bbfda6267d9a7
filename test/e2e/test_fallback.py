"""Faults that show only after launch: every rank ends in the same mode, or all exit."""

import itertools

import httpx
import pytest

from support import eagle
from support.eagle import TREE, assert_lossless, flags

TWO_RANKS = ("--tp-size", 2)
# The stage that the log names, and the runners that keep their graphs (None: a plain server).
OUTCOMES = {
    "construct": ("load", None),
    "load": ("load", None),
    "nan": ("load", None),
    "other-fc": ("load", None),
    "pool": ("KV pool", None),
    "backends": ("attention backends", None),
    "warm-up": ("warm-up", None),
    "autotune": ("warm-up", None),
    "planning": ("warm-up", None),
    "slow-peer": ("attention backends", None),
    "capture-memory": ("draft capture", {"draft": False, "extend": True}),
    "buffers": ("draft buffers", {"draft": False, "extend": True}),
    "narrow-buffer": ("extend buffers", {"draft": True, "extend": False}),
    "prefill-capture": ("prefill capture", {"prefill": False, "draft": True, "extend": True}),
    "draft-capture": ("draft capture", {"draft": False, "extend": True}),
    "extend-capture": ("extend capture", {"draft": True, "extend": False}),
}
CAUSES = {
    "nan": "down_proj.weight holds NaN",
    "other-fc": "fc.weight takes 100 inputs, and the target gives 192 (3 layers x 64)",
    "narrow-buffer": "buffer is 144 wide in torch.float32, and the head's weights need 192",
    "buffers": "OutOfMemoryError: sabotaged",
    "capture-memory": "OutOfMemoryError: sabotaged",
}


def assert_recovered(server, target, fault, rank):
    stage, graphs = OUTCOMES[fault]
    answers = assert_lossless(server, target)
    status = eagle.status(server)
    assert (status["mode"], status["graphs"]) == (("eager", graphs) if graphs else ("plain", {}))
    if graphs:
        assert eagle.accept_length(answers) > 1.2
    [finding] = status["findings"]
    assert f"rank {rank}, {stage}: " in finding["message"]
    assert server.log.count(CAUSES.get(fault, "RuntimeError: sabotaged")) == 1
    assert ("--mem-fraction-static" in finding["remedy"]) == ("OutOfMemory" in finding["message"])


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    ("fault", "rank"),
    [
        *(("load", 1), ("extend-capture", 1), ("planning", 1)),
        *slow(("load", 0), ("extend-capture", 0), ("nan", 1), ("pool", 1), ("backends", 1)),
        *slow(*itertools.product(("buffers", "draft-capture"), (0, 1))),
    ],
)
def test_two_ranks_fall_back_together(launch, target, head, fault, rank):
    env = {"TEST_FAULT": f"{fault}:{rank}"}
    with launch(*flags(target, head, TREE), *TWO_RANKS, env=env) as server:
        assert_recovered(server, target, fault, rank)


@pytest.mark.parametrize(
    "fault",
    ["nan", "narrow-buffer", "autotune", *slow(["construct"], ["other-fc"], ["prefill-capture"])],
)
def test_a_single_rank_recovers(launch, target, head, fault):
    with launch(*flags(target, head), env={"TEST_FAULT": f"{fault}:0"}) as server:
        assert_recovered(server, target, fault, 0)


def test_a_slow_peer_is_waited_for(launch, target, head):
    with launch(*flags(target, head), *TWO_RANKS, env={"TEST_FAULT": "slow-peer:all"}) as server:
        assert_recovered(server, target, "slow-peer", 1)


@pytest.mark.both_versions
def test_a_capture_that_runs_out_of_memory_frees_the_shared_pool(launch, target, head):
    env = {"TEST_FAULT": "capture-memory:1"}
    with launch(*flags(target, head), *TWO_RANKS, env=env) as server:
        assert_recovered(server, target, "capture-memory", 1)
        eagle.assert_drafts_as(head, server)
        # Only dropping every graph frees it, so the healthy ones are captured again.
        assert server.log.count("Capture draft extend CUDA graph end") == 2


@pytest.mark.slow
@pytest.mark.both_versions
def test_several_tokenizer_workers_outlive_a_late_fallback(launch, target, head):
    # Each worker imports SGLang for itself, which takes longer than uvicorn would wait.
    env = {"TEST_FAULT": "nan:0", "SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300"}
    with launch(*flags(target, head), "--tokenizer-worker-num", 2, env=env) as server:
        assert_recovered(server, target, "nan", 0)


def test_the_latest_fallback_works_under_the_overlap_scheduler_and_shows_in_metrics(
    launch, target, head
):
    env = {"TEST_FAULT": "warm-up:0", "TEST_OVERLAP": "1"}
    with launch(*flags(target, head, TREE), "--enable-metrics", env=env) as server:
        assert_recovered(server, target, "warm-up", 0)
        assert server.info()["disable_overlap_schedule"] is False
        metrics = httpx.get(f"{server.url}/metrics", follow_redirects=True).text
    assert 'sglang:eagle3_mode{mode="plain"} 1.0' in metrics
    assert 'sglang:eagle3_mode{mode="graph"} 0.0' in metrics


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("warm-up:1", "rank 1 failed in warm-up: RuntimeError: sabotaged; its peers are stuck"),
        ("death:1", "rank 1 died while starting"),
        *slow(
            ("warm-up:0", "rank 0 failed in warm-up: RuntimeError: sabotaged; its peers are stuck"),
            ("sticky:1", "warm-up: RuntimeError: sabotaged; the device of rank 1 stays"),
            ("queued:all", "RuntimeError: sabotaged; the device of rank 0 does not answer"),
        ),
    ],
)
def test_what_cannot_be_recovered_ends_all_ranks_and_is_named(launch, target, head, fault, reason):
    failure = launch.failing(*flags(target, head), *TWO_RANKS, env={"TEST_FAULT": fault}, within=60)
    assert failure.log.count("the server cannot start") == 1
    assert reason in failure.log


def test_on_request_a_late_fault_ends_the_launch(launch, target, head):
    more = (*TWO_RANKS, "--eagle3-on-fault", "error")
    failure = launch.failing(*flags(target, head), *more, env={"TEST_FAULT": "nan:1"}, within=60)
    assert failure.log.count("error[draft-failed]") == 1
    assert "serving without speculation" not in failure.log


def test_a_launch_that_asks_for_a_gpu_is_not_served_on_the_cpu(launch, target, head):
    failure = launch.failing(*flags(target, head), "--device", "cuda")
    assert "asks for --device cuda, but only the CPU platform is active" in failure.log
