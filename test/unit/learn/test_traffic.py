"""The recording's files and limits."""

import errno
import itertools
import shutil
import time
from array import array
from pathlib import Path

import pytest

from sgl_eagle3.errors import UserError
from sgl_eagle3.traffic import recorder, segments
from sgl_eagle3.traffic.recorder import Limits, Recorder
from sgl_eagle3.traffic.segments import Exchange, read_newest_first
from support.operating import until

VERSION_1 = Path(__file__).with_name("version_1")
TARGET = "8x64, 260 tokens"


def exchange(number):
    return Exchange(time.time(), array("q", [number] * 50), array("q", [1, 2]))


def record(into, numbers):
    written = into.to_json()["written"] + len(numbers)
    for number in numbers:
        into.add(exchange(number))
    until(lambda: into.to_json()["written"] == written, seconds=20)


def numbers_in(folder):
    return [each.prompt[0] for each in read_newest_first(folder, TARGET)]


def test_version_1_opens():
    assert list(read_newest_first(VERSION_1, TARGET)) == [
        Exchange(1798514001.5, [1], [2, 3, 4]),
        Exchange(1798514000.25, [5, 6, 7], [8, 9]),
    ]
    assert not list(read_newest_first(VERSION_1, "another target"))


def test_a_damaged_line_costs_only_itself_and_a_later_version_is_named(tmp_path):
    [path] = shutil.copytree(VERSION_1, tmp_path / "copy").iterdir()
    whole = path.read_bytes()
    damage = b'\xff\n[1]\n{"time":1,"prompt":["a"],"answer":[1]}\n{"time":2,"prompt":[1,'
    path.write_bytes(whole + damage)
    path.with_name("traffic-1-1.jsonl").touch()
    assert numbers_in(path.parent) == [1, 5]
    path.write_bytes(whole.replace(b'"version":"1"', b'"version":"2"'))
    with pytest.raises(UserError, match="upgrade"):
        numbers_in(path.parent)


def test_the_newest_stay_within_the_size_and_other_files_are_left_alone(tmp_path):
    (tmp_path / "notes.jsonl").write_text("mine")
    record(Recorder(Limits(tmp_path, 20_000, 3600), TARGET, print), range(600))
    assert 15_000 < sum(path.stat().st_size for path in tmp_path.glob("traffic-*")) <= 20_000
    kept = numbers_in(tmp_path)
    assert kept == list(range(599, 599 - len(kept), -1))
    assert (tmp_path / "notes.jsonl").exists()


def test_old_requests_go_even_when_no_new_ones_come(tmp_path):
    record(Recorder(Limits(tmp_path, 20_000, 1), TARGET, print), range(3))
    assert numbers_in(tmp_path) == [2, 1, 0]
    until(lambda: not list(tmp_path.iterdir()), seconds=20)


def test_a_full_disk_is_reported_once_and_recording_resumes(tmp_path, monkeypatch):
    def open_a_full_disk(descriptor, mode):
        open(descriptor, mode).close()
        return open("/dev/full", mode)

    faults, numbers = [], itertools.count()
    into = Recorder(Limits(tmp_path, 20_000, 3600), TARGET, faults.append)
    with monkeypatch.context() as full:
        full.setattr(recorder, "open", open_a_full_disk, raising=False)
        until(lambda: into.add(exchange(0)) or faults and next(numbers) > 6)
        time.sleep(0.6)
        assert [fault.errno for fault in faults] == [errno.ENOSPC]
        assert not segments.segments_in(tmp_path)
    record(into, [7])
    assert numbers_in(tmp_path) == [7]
    until(lambda: faults[1:] == [None], seconds=20)
