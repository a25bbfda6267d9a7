"""Heads whose widths differ from their target's, for good reasons and for bad."""

import pytest

from support import eagle, tiny
from support.eagle import TREE, assert_lossless, flags

NARROW = {"hidden_size": 48, "embedding": "head"}


def undeclared(config):
    """As SafeAILab's trainer leaves it: nothing says how wide the target is."""
    return tiny.without(config, "target_hidden_size", "num_aux_hidden_states", "eagle_config")


@pytest.fixture
def misfit(head_of):
    return head_of("llama", updates=0, target_hidden_size=96, **NARROW)


@pytest.mark.parametrize(
    ("edit", "repairs"),
    [pytest.param(dict, [], marks=pytest.mark.slow), (undeclared, ["fc-width"])],
)
def test_a_narrow_head_is_served_with_graphs(launch, target, head_of, tmp_path, edit, repairs):
    head = tiny.edited_copy(head_of("llama", **NARROW).folder, tmp_path / "head", config=edit)
    with launch(*flags(target, head, TREE)) as server:
        assert eagle.accept_length(assert_lossless(server, target)) > 1.2
        status = eagle.status(server)
        assert (status["mode"], status["graphs"]) == ("graph", {"draft": True, "extend": True})
        assert (status["plan"]["fc_in"], status["plan"]["hidden_size"]) == (3 * 64, 48)
        assert eagle.codes(server) == repairs


@pytest.mark.slow
def test_stock_sglang_dies_of_the_undeclared_narrow_head(launch, target, head_of, tmp_path):
    head = tiny.edited_copy(head_of("llama", **NARROW).folder, tmp_path / "head", undeclared)
    failure = launch.failing(*flags(target, head), env={"SGL_EAGLE3": "0"})
    assert "[48, 192]" in failure.log and "[48, 144]" in failure.log


@pytest.mark.slow
def test_stock_sglang_dies_in_extend_capture_of_a_wrong_buffer_as_on_cuda(launch, target, head):
    env = {"SGL_EAGLE3": "0", "TEST_FAULT": "narrow-buffer:0"}
    assert "16x144 and 192x64" in launch.failing(*flags(target, head), env=env).log


def test_a_misfit_is_found_before_the_target_loads_and_the_server_is_plain(launch, target, misfit):
    with launch(*flags(target, misfit)) as server:
        answers = assert_lossless(server, target)
        assert "spec_verify_ct" not in answers[0]["meta_info"]
        assert eagle.status(server)["mode"] == "plain"
        assert eagle.codes(server) == ["fc-width"]
        before_loading, _ = server.log.split("Load weight begin", 1)
    assert "error[fc-width]" in before_loading
    assert "fc.weight takes 288 inputs (3 layers x 96)" in before_loading
    assert "serving without speculation" in before_loading


@pytest.mark.parametrize(
    ("flag", "env"), [(["--eagle3-on-fault", "error"], {}), ([], {"SGL_EAGLE3_ON_FAULT": "error"})]
)
def test_on_request_a_misfit_ends_the_launch_at_once(launch, target, misfit, flag, env):
    failure = launch.failing(*flags(target, misfit), *flag, env=env)
    assert failure.status == 1
    assert "error[fc-width]" in failure.log
    assert "Load weight begin" not in failure.log and "Traceback" not in failure.log


def test_a_head_that_the_check_passes_on_still_meets_the_workers(launch, target, misfit):
    with launch(*flags(target, misfit), "--speculative-draft-load-format", "dummy") as server:
        assert_lossless(server, target)
        assert eagle.codes(server) == ["not-checked", "draft-failed"]
        assert "fc.weight takes 288 inputs, and the target gives 192" in server.log
