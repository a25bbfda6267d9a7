"""The recording's files and limits."""

import errno
import itertools
import os
import shutil
import time
from array import array
from pathlib import Path

import pytest

from sgl_eagle3.errors import UserError
from sgl_eagle3.traffic import segments
from sgl_eagle3.traffic.recorder import Limits, Recorder
from sgl_eagle3.traffic.segments import Exchange, newest_first
from support.operating import read_newest_first, until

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
    [path] = shutil.copytree(VERSION_1, tmp_path / "copy").glob("traffic-*")
    whole = path.read_bytes()
    damage = b'\xff\n[1]\n{"time":1,"prompt":["a"],"answer":[1]}\n{"time":2,"prompt":[1,'
    path.write_bytes(whole + damage)
    path.with_name("traffic-1-1.jsonl").touch()
    assert numbers_in(path.parent) == [1, 5]
    path.write_bytes(whole.replace(b'"version":"1"', b'"version":"2"'))
    with pytest.raises(UserError, match="upgrade"):
        numbers_in(path.parent)


@pytest.fixture(params=["folder", "memory"])
def folder(request, tmp_path):
    return tmp_path if request.param == "folder" else None


def numbers_of(recorder):
    reader = recorder.reader
    return [each.prompt[0] for each in newest_first(reader.segments(), reader.page)]


def test_the_newest_stay_within_the_size_and_other_files_are_left_alone(tmp_path, folder):
    (tmp_path / "notes.jsonl").write_text("mine")
    record(into := Recorder(Limits(folder, 20_000, 3600), TARGET, print), range(600))
    assert 15_000 < sum(segment.size for segment in into.reader.segments()) <= 20_000
    kept = numbers_of(into)
    assert kept == list(range(599, 599 - len(kept), -1))
    assert (tmp_path / "notes.jsonl").exists()


def test_old_requests_go_even_when_no_new_ones_come(tmp_path, folder):
    record(into := Recorder(Limits(folder, 20_000, 1), TARGET, print), range(3))
    assert numbers_of(into) == [2, 1, 0]
    until(lambda: not into.reader.store.names(), seconds=20)
    assert not list(tmp_path.iterdir())


def write_segment(folder, writer, times, target=TARGET):
    path = folder / segments.segment_name(times[0], writer)
    lines = (segments.exchange_line(Exchange(at, [at] * (at % 40), [1])) for at in times)
    path.write_bytes(segments.header_line(target) + b"".join(lines))
    os.utime(path, (times[-1], times[-1]))
    return path


@pytest.mark.parametrize("page_bytes", [1, 57, 1000])
def test_the_pages_of_several_writers_merge_lazily(tmp_path, monkeypatch, page_bytes):
    def page(name, end):
        asked.append(name)
        assert len(found := reader.page(name, end)) <= page_bytes
        return found

    monkeypatch.setattr(segments, "PAGE_BYTES", page_bytes)
    pruned = write_segment(tmp_path, 1, [1, 2, 3])
    write_segment(tmp_path, 1, range(5, 20, 2))
    growing = write_segment(tmp_path, 1, range(6, 20, 2))  # containers give out the same ids
    reader, asked = segments.Reader(segments.Folder(tmp_path), TARGET), []
    traffic = newest_first(reader.segments(), page)
    with growing.open("ab") as file:
        file.write(segments.exchange_line(exchange(99)))
    assert [each.time for each in itertools.islice(traffic, 15)] == list(range(19, 4, -1))
    assert pruned.name not in asked
    pruned.unlink()
    assert not list(traffic)


def test_a_reader_gives_nothing_but_its_targets_segments(tmp_path):
    (folder := tmp_path / "record").mkdir()
    others = write_segment(folder, 1, [1], "another target")
    outside = write_segment(tmp_path, 1, [2])
    reader = segments.Reader(segments.Folder(folder), TARGET)
    assert not reader.segments()
    for name in (others.name, f"../{outside.name}", str(outside)):
        assert reader.page(name, 1000) == b""


def test_a_full_disk_is_reported_once_and_recording_resumes(tmp_path, monkeypatch):
    def open_a_full_disk(descriptor, mode):
        open(descriptor, mode).close()
        return open("/dev/full", mode)

    faults, numbers = [], itertools.count()
    into = Recorder(Limits(tmp_path, 20_000, 3600), TARGET, faults.append)
    with monkeypatch.context() as full:
        full.setattr(segments, "open", open_a_full_disk, raising=False)
        until(lambda: into.add(exchange(0)) or faults and next(numbers) > 6)
        time.sleep(0.6)
        assert [fault.errno for fault in faults] == [errno.ENOSPC]
        assert not segments.segments_in(tmp_path)
    record(into, [7])
    assert numbers_in(tmp_path) == [7]
    until(lambda: faults[1:] == [None], seconds=20)
