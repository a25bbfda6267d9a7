"""Real ranks over gloo, on one node and on two."""

import contextlib

import pytest

from sgl_eagle3.servers.server import reserved_port
from support import eagle, tiny
from support.eagle import CHAIN, TREE, assert_lossless, flags


@pytest.mark.parametrize(
    "tree", [pytest.param(CHAIN, marks=pytest.mark.slow), TREE], ids=["chain", "tree"]
)
@pytest.mark.parametrize(
    ("family", "ranks"),
    [("llama", 2), pytest.param("gpt_oss", 1, marks=pytest.mark.slow), ("gpt_oss", 2)],
)
def test_output_is_the_targets(launch, target_of, head_of, family, ranks, tree):
    target = target_of(family)
    # GPT-OSS runs well past its window, with taps at the first and the final boundary.
    head = head_of(family, taps=(0, 4, tiny.LAYERS)) if family == "gpt_oss" else head_of(family)
    with launch(*flags(target, head, tree), "--tp-size", ranks) as server:
        answers = assert_lossless(server, target)
        assert eagle.status(server)["mode"] == "graph"
        assert ("SWAKVPool" in server.log) == (family == "gpt_oss")
        # A later request that reuses this KV would go wrong if the draft had written to it.
        longer = [tiny.prompts(5)[0] + answers[0]["output_ids"]]
        [again] = assert_lossless(server, target, longer, [10])
    assert again["meta_info"]["cached_tokens"] > 20
    assert eagle.accept_length(answers) > 1.2


@pytest.fixture
def two_nodes(launch):
    """Starts node 1, and gives the flags for node 0."""

    @contextlib.contextmanager
    def start(*node_flags, env=None):
        with reserved_port() as port:
            cluster = ("--tp-size", 2, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{port}")
            with launch.started(*node_flags, *cluster, "--node-rank", 1, env=env) as second:
                yield cluster, second

    return start


@pytest.mark.slow
def test_two_nodes_serve(launch, two_nodes, target, head):
    both = flags(target, head, TREE)
    with two_nodes(*both) as (cluster, _), launch(*both, *cluster) as server:
        assert eagle.accept_length(assert_lossless(server, target)) > 1.2
        assert eagle.status(server)["mode"] == "graph"


@pytest.mark.slow
def test_a_governor_on_one_node_lifts_no_cap(launch, two_nodes, target, head):
    both = flags(target, head)
    with two_nodes(*both) as (cluster, _), launch(*both, *cluster, *eagle.GOVERNOR) as server:
        assert_lossless(server, target)
        assert server.info()["internal_states"][0]["effective_max_running_requests_per_dp"] == 48


def test_a_node_without_the_head_takes_the_other_plain(launch, two_nodes, target, head, tmp_path):
    with (
        two_nodes(*flags(target, tmp_path / "not-copied")) as (cluster, _),
        launch(*flags(target, head), *cluster) as server,
    ):
        assert_lossless(server, target)
        status = eagle.status(server)
    assert status["mode"] == "plain"
    assert "found on rank 1" in status["findings"][0]["message"]


@pytest.mark.slow
def test_nodes_with_different_heads_go_plain(launch, two_nodes, target, head, head_of):
    with (
        two_nodes(*flags(target, head_of("llama", updates=0, taps=(1, 4, 5)))) as (cluster, _),
        launch(*flags(target, head), *cluster) as server,
    ):
        assert_lossless(server, target)
        assert eagle.codes(server) == ["plan-conflict"]
        assert "taps is (2, 4, 5) on rank 0, and (1, 4, 5) on rank 1" in server.log


@pytest.mark.slow
def test_a_backend_conflict_ends_both_nodes_and_names_the_flag(launch, two_nodes, target, head):
    with two_nodes(*flags(target, head), "--page-size", 4) as (cluster, second):
        failure = launch.failing(*flags(target, head), *cluster, within=60)
        assert second.process.wait() != 0
        assert "error[backend-conflict]" in second.log
    assert "launch every node with --attention-backend sgl_eagle3_cpu" in failure.log
    assert "Load weight begin" not in failure.log


@pytest.mark.slow
def test_nodes_with_different_tiers_go_plain(launch, two_nodes, target, head):
    with (
        two_nodes(*flags(target, head), env={"TEST_BREAK_TIERS": "triton_window"}) as (cluster, _),
        launch(*flags(target, head), *cluster) as server,
    ):
        assert_lossless(server, target)
        assert "tier triton_window is live on rank 0, and off on rank 1" in server.log
