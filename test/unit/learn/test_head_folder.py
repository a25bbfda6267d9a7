"""What `learn` leaves in --out, and which head the link `current` names."""

import json
import stat
import time

import pytest
import torch
from safetensors.torch import save_file

from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.cli.main import main
from sgl_eagle3.learn.heads import open_head_folder
from sgl_eagle3.servers.connection import AdminClient
from sgl_eagle3.traffic.segments import segment_name


@pytest.fixture
def heads(tmp_path):
    """Two learned heads, and the launch's, whose files are the newest."""
    found = {}
    for name, folder in ((1, "out/head-0001"), (2, "out/head-0002"), (0, "launched")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config.json").write_text("{}")
        save_file({"fc.weight": torch.full([2, 2], name)}, tmp_path / folder / "model.safetensors")
        found[name] = identify(tmp_path / folder).to_json()
    return found


@pytest.mark.parametrize(
    ("linked", "served", "previous", "trials", "expected"),
    [
        (None, 0, None, {}, 0),
        (0, 1, 0, {1: "running"}, 0),
        (0, 1, 0, {1: "passed"}, 1),
        (1, 1, None, {1: "passed", 2: "rolled_back"}, 1),
        (0, 2, 1, {1: "passed", 2: "running"}, 1),
        (0, 2, 1, {2: "running"}, 0),  # the first one's trial was cut short
        (2, 1, None, {}, 2),  # another replica
        (2, 0, None, {}, 2),
        (2, 1, 2, {2: "passed", 1: "passed"}, 2),
        (2, 1, None, {2: "withdrawn"}, 1),
        (1, 0, None, {1: "rolled_back"}, 0),
    ],
)
def test_the_link_names_the_newest_head_that_has_passed(
    tmp_path, heads, linked, served, previous, trials, expected
):
    current = tmp_path / "out/current"
    if linked is not None:
        current.symlink_to(heads[linked]["path"])
    report = {
        "head": heads[served],
        "previous_head": heads.get(previous),
        "on_trial": trials.get(served) == "running",
        "trials": {heads[name]["id"]: verdict for name, verdict in trials.items()},
    }
    with open_head_folder(tmp_path / "out") as folder:
        folder.update_link([report])
    assert identify(current).to_json() == heads[expected]


def test_only_what_a_killed_run_left_is_cleared(tmp_path):
    mine = [".work/notes", ".partial-notes/notes", "head-0001/config.json", ".lock"]
    for name in (*mine, ".partial-0a1b2c3d/model.safetensors"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    with open_head_folder(tmp_path) as folder:
        assert stat.S_IMODE(folder.scratch.stat().st_mode) == 0o700
    assert {path.name for path in tmp_path.iterdir()} == {name.split("/")[0] for name in mine}
    assert {(tmp_path / name).read_text() for name in mine} == {"mine"}


@pytest.fixture
def learn(tmp_path, monkeypatch, capsys):
    """Against a server that has this report."""
    monkeypatch.setattr("os.nice", lambda _: 0)
    monkeypatch.setattr(torch, "set_flush_denormal", lambda _: None)

    def run(report):
        monkeypatch.setattr(AdminClient, "replicas_for_admin", lambda _: [report])
        assert main(["learn", "server.invalid", "--out", str(tmp_path / "out"), "--json"]) == 1
        return json.loads(capsys.readouterr().out)["findings"][0]

    return run


def test_a_disk_without_inodes_gives_a_report(learn, heads, monkeypatch):
    def no_inodes(_target, link, *_):
        raise OSError(28, "No space left on device", str(link))

    monkeypatch.setattr("os.symlink", no_inodes)
    finding = learn({"head": heads[0], "plan": None})
    assert "No space left" in finding["message"] and "inodes" in finding["remedy"]


def test_a_recording_expires_though_the_server_no_longer_records(learn, tmp_path):
    names = [segment_name(time.time() - age, 1) for age in (7200, 60)] + ["traffic-notes.jsonl"]
    (record := tmp_path / "record").mkdir()
    for name in names:
        (record / name).touch()
    learn({"plan": None, "recording": {"folder": str(record), "most_seconds": 3600}})
    assert len(list(record.iterdir())) == 3  # that is the server's job
    learn({"plan": None})
    assert {path.name for path in record.iterdir()} == set(names[1:])
