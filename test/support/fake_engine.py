"""Puts fake_sglang.py in the place of SGLang for subprocesses, and reads what it recorded."""

import json
import shutil
import time
from pathlib import Path

import psutil


class FakeEngine:
    def __init__(self, folder, monkeypatch):
        self._folder = folder
        self._journal = folder / "journal"
        self._journal.touch()
        package = folder / "sglang"
        package.mkdir()
        (package / "__init__.py").touch()
        shutil.copy(Path(__file__).with_name("fake_sglang.py"), package / "launch_server.py")
        monkeypatch.setenv("PYTHONPATH", str(folder))
        monkeypatch.setenv("JOURNAL", str(self._journal))

    def model(self, name):
        folder = self._folder / name
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text("{}")
        return str(folder)

    def entries(self, key):
        entries = map(json.loads, self._journal.read_text().splitlines())
        return [entry for entry in entries if key in entry]

    def survivors(self):
        """The servers and their children that are still running, after a moment to die."""
        pids = [pid for entry in self.entries("pids") for pid in entry["pids"]]
        assert pids
        eventually(lambda: not any(map(_is_running, pids)), seconds=3)
        return list(filter(_is_running, pids))


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


def _is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
