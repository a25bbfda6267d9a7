"""What `learn` leaves in --out, which head `current` names, and which servers it brings there."""

import contextlib
import json
import shutil
import stat
from pathlib import Path

import pytest

from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.cli.main import main
from sgl_eagle3.errors import UserError
from sgl_eagle3.findings import Refusal
from sgl_eagle3.learn.heads import open_head_folder
from sgl_eagle3.servers.connection import NoPlugin
from sgl_eagle3.servers.fleet import Fleet
from support.scripted_fleet import ScriptedFleet, write_head


class Learner:
    """What `learn` does, but for the learning."""

    def __init__(self, out, servers):
        self.out, self.servers, self.said = out, servers, []
        self._running = contextlib.ExitStack()
        self.restart()

    def restart(self):
        self.close()
        self.folder = self._running.enter_context(open_head_folder(self.out))
        self.fleet = Fleet(self.servers.urls, None)

    def close(self):
        self._running.close()

    def learn(self, seconds=600):
        self.watch(1)
        parent = identify(self.servers[-1].head).id
        self.newest = write_head(head := self.folder.next_head(), int(head.name[-1]))
        until = self.servers.now + seconds
        return self.folder.roll_out(self.fleet, head, parent, until, self.said.append)

    def watch(self, times=4):
        for _ in range(times):
            self.servers.sleep(6)
            self.folder.catch_up(self.fleet, self.said.append)

    @property
    def current(self):
        return (self.out / "current").resolve()


@pytest.fixture
def launched(tmp_path):
    return write_head(tmp_path / "launched", 100)


@pytest.fixture
def servers(monkeypatch, launched):
    return ScriptedFleet(monkeypatch, launched, 3)


@pytest.fixture
def learner(tmp_path, servers):
    with contextlib.closing(Learner(tmp_path / "out", servers)) as learner:
        yield learner


def test_the_link_waits_for_a_trial_that_a_later_run_sees_end(learner, servers, launched):
    rollout = learner.learn(seconds=0)
    assert (rollout.trial, rollout.head) == ("running", identify(learner.newest))
    assert servers.heads == [learner.newest, launched, launched]
    assert identify(learner.current).id == identify(launched).id
    learner.restart()
    learner.watch()
    assert [learner.current, *servers.heads] == [learner.newest] * 4


def test_the_first_head_is_copied_from_any_server_that_gives_it(learner, servers, monkeypatch):
    def fetch_head(server, folder):
        if server.url == servers[0].url:  # it does not record, and so lacks the route
            raise NoPlugin()
        shutil.copytree(servers[1].head, folder)

    monkeypatch.setattr("sgl_eagle3.learn.heads.fetch_head", fetch_head)
    learner.watch(1)
    assert learner.current.name == "head-0000"


def test_a_head_that_failed_stays_out_though_all_have_forgotten(learner, servers, launched):
    servers[0].dislikes = {learner.folder.next_head()}
    rollout = learner.learn()
    assert (rollout.trial, rollout.head.id) == ("rolled_back", identify(launched).id)
    for each in (*servers, learner):
        each.restart()
    learner.watch()
    assert [len(each.given) for each in servers] == [1, 0, 0]
    assert learner.current.name == "head-0000"


def test_a_later_rollback_is_not_repeated_and_does_not_move_the_link(learner, servers, launched):
    servers[1].dislikes = {head := learner.folder.next_head()}
    learner.learn()
    learner.watch()
    learner.restart()
    learner.watch()
    assert (servers[1].given, servers[1].head, learner.current) == ([head], launched, head)
    learner.learn()
    assert servers.heads == [learner.newest] * 3


def test_late_and_restarted_servers_are_named_and_catch_up(learner, servers):
    learner.learn()
    learner.watch()
    servers[0].is_up = servers[1].is_up = False
    learner.learn()
    learner.watch()
    assert sum(line.startswith(f"{servers[0].url} is down") for line in learner.said) == 1
    servers[0].is_up = True
    servers[1].restart()
    servers[2].is_up = False  # so only older heads are to be seen
    learner.restart()
    learner.watch()
    assert [learner.current, *servers.heads] == [learner.newest] * 4


def test_a_head_that_no_server_took_is_not_lost_nor_sent_without_end(learner, servers):
    learner.learn()
    servers[0].restart()
    for each in servers:
        each.refuses = True
    with pytest.raises(Refusal):
        learner.learn()
    learner.watch(100)
    assert len(servers[0].given) < 12
    servers[1].refuses = servers[2].refuses = False
    learner.restart()
    learner.watch(6)
    assert [learner.current, *servers.heads[1:]] == [learner.newest] * 3


def test_an_operators_rollback_moves_the_link_back_for_good(learner, servers):
    learner.learn()
    first = learner.newest
    learner.learn()
    learner.watch()
    servers[0].rollback()
    learner.watch(1)
    for each in (servers[0], learner):
        each.restart()
    learner.watch()
    assert [learner.current, *servers.heads] == [first, first, learner.newest, learner.newest]


def test_a_rollback_leaves_no_restarted_server_on_the_head_of_its_launch(learner, servers):
    learner.learn()
    first = learner.newest
    learner.learn()
    servers[0].restart()
    learner.watch()
    for each in servers:
        each.rollback()
    learner.watch()
    assert [learner.current, *servers.heads] == [first] * 4


@pytest.mark.parametrize("choice", ["launched", "out/head-0001", "foreign"])
def test_an_operators_swap_stays(learner, servers, tmp_path, choice):
    write_head(tmp_path / "foreign", 200)
    learner.learn()
    learner.learn()
    servers[0].swap(tmp_path / choice)
    learner.watch()
    assert (servers[0].head, learner.current) == (tmp_path / choice, learner.newest)
    learner.learn()
    assert servers.heads == [tmp_path / choice, learner.newest, learner.newest]


def test_a_server_that_was_launched_with_another_head_keeps_it(learner, servers, tmp_path):
    learner.learn()
    servers[0].launched = write_head(tmp_path / "foreign", 200)
    servers[0].restart()
    learner.watch()
    assert servers[0].head == tmp_path / "foreign"


def test_a_learner_that_lost_its_folder_still_knows_a_restart(learner, servers, tmp_path):
    learned = write_head(tmp_path / "learned", 7, parent="of the lost folder")
    for each in servers[1:]:
        each.swap(learned)
    servers.sleep(60)
    learner.watch()
    assert {identify(each).id for each in (learner.current, *servers.heads)} == {
        identify(learned).id
    }


def test_a_folder_without_verdicts_keeps_its_link_and_sends_no_untried_head(learner, servers):
    first, _ = (write_head(learner.folder.next_head(), number) for number in (1, 2))
    (learner.out / "current").symlink_to(first.name)
    servers[0].launched = learner.out / "current"
    servers[0].restart()
    learner.restart()
    learner.watch()
    assert learner.current == first and not any(each.given for each in servers)


def test_verdicts_of_version_1_are_read_and_outlast_a_deleted_head(learner, servers):
    shutil.copy(Path(__file__).parent / "version_1/trials.json", learner.out / ".trials.json")
    first = write_head(learner.out / "head-0001", 1)
    learner.restart()
    learner.watch()
    assert [learner.current, *servers.heads] == [first] * 4
    assert learner.folder.next_head().name == "head-0003"
    (learner.out / ".trials.json").write_text('{"format": "sgl-eagle3-trials", "version": "2"}')
    with pytest.raises(UserError, match="newer version"):
        learner.restart()


def test_only_what_a_killed_run_left_is_cleared(tmp_path):
    mine = [".work/notes", ".partial-notes/notes", "head-0001/config.json", ".lock"]
    for name in (*mine, ".partial-0a1b2c3d/model.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    with open_head_folder(tmp_path) as folder:
        assert stat.S_IMODE(folder.scratch.stat().st_mode) == 0o700
    assert {path.name for path in tmp_path.iterdir()} == {name.split("/")[0] for name in mine}
    assert {(tmp_path / name).read_text() for name in mine} == {"mine"}


def test_a_disk_without_inodes_gives_a_report(servers, tmp_path, monkeypatch, capsys):
    def no_inodes(_target, link, *_):
        raise OSError(28, "No space left on device", str(link))

    monkeypatch.setattr("os.symlink", no_inodes)
    monkeypatch.setattr("os.nice", lambda _: 0)
    monkeypatch.setattr("torch.set_flush_denormal", lambda _: None)
    assert main(["learn", *servers.urls, "--out", str(tmp_path / "out"), "--json"]) == 1
    [finding] = json.loads(capsys.readouterr().out)["findings"]
    assert "No space left" in finding["message"] and "inodes" in finding["remedy"]
