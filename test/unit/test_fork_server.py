"""The fork server must not leave servers behind or hide their failures."""

import contextlib

import pytest

from sgl_eagle3.servers.fork_server import ForkServer
from sgl_eagle3.servers.server import ServerFailed, start_server, wait_until_ready
from support.fake_engine import eventually
from support.servers import Launcher

HEAD = "--speculative-draft-model-path"


@pytest.fixture
def forks(fake_engine):
    with contextlib.closing(ForkServer({}, preload=["http.server"])) as forks:
        yield forks


def test_forked_server_answers_and_ends_with_its_children(forks, fake_engine, tmp_path):
    with start_server("a", [], tmp_path / "log", spawn=forks.spawn) as server:
        wait_until_ready(server)
        assert server.complete([[5, 6]], 3)[0].token_ids == [5, 6, 5]
        assert "POST /generate" in server.log
    assert fake_engine.survivors() == []


@pytest.mark.parametrize(
    ("head", "timeout", "status", "cause"),
    [("crashes", 30, 1, "no such tensor"), ("hangs", 0.2, None, "not ready after 0.2 s")],
)
def test_forked_failure(forks, tmp_path, head, timeout, status, cause):
    with (
        start_server("a", [HEAD, head], tmp_path / "log", spawn=forks.spawn) as server,
        pytest.raises(ServerFailed, match=cause) as failure,
    ):
        wait_until_ready(server, timeout=timeout)
    assert failure.value.status == status


def test_launches_end_when_the_caller_is_gone(forks, fake_engine, tmp_path):
    forks.spawn([HEAD, "hangs"], {}, tmp_path / "log")
    assert eventually(lambda: fake_engine.entries("pids"))
    forks.close()
    assert fake_engine.survivors() == []


def test_a_preload_that_starts_threads_is_refused(fake_engine, tmp_path, capfd):
    (tmp_path / "threaded.py").write_text(
        "import threading, time\nthreading.Thread(target=time.sleep, args=[9], daemon=True).start()"
    )
    with (
        contextlib.closing(ForkServer({}, preload=["threaded"])) as forks,
        pytest.raises(RuntimeError, match="the fork server exited with 1"),
    ):
        forks.spawn([], {}, tmp_path / "log")
    assert "preloading started threads" in capfd.readouterr().err


def test_expecting_a_failure(fake_engine, tmp_path):
    with Launcher(tmp_path) as launch:
        failure = launch.failing(HEAD, "crashes", cold=True)
        assert (failure.status, "no such tensor" in failure.log) == (1, True)
        with pytest.raises(AssertionError, match="the launch succeeded"):
            launch.failing(HEAD, "sound", cold=True)
