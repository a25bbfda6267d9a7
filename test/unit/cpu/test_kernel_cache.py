"""The cache of compiled kernels: a damaged or unusable one costs only a compilation."""

import os
import subprocess
import sys

import pytest

from sgl_eagle3_srt.cpu.kernels import build, library

pytestmark = pytest.mark.skipif(library.runnable() == ["torch"], reason="nothing is compiled here")

# In a process of its own, since a truncated library kills whoever loads it.
LOAD = """
import pathlib, sys
from sgl_eagle3_srt.cpu.kernels import build
build.SOURCES = pathlib.Path(sys.argv[1])
print(build.load(()).answer())
"""


@pytest.fixture
def load(tmp_path):
    """Builds a small library, which is quicker than the kernels. Returns what was logged."""
    (tmp_path / "answer.c").write_text("int answer(void) { return 42; }")

    def load(cache=tmp_path / "cache", **variables):
        env = os.environ | {"XDG_CACHE_HOME": str(cache)} | variables
        command = [sys.executable, "-c", LOAD, tmp_path]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (0, "42\n"), done.stderr
        return done.stderr

    return load


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:5000], lambda data: data[:999].ljust(len(data), b"\0")],
    ids=["empty", "truncated", "zeroed"],
)
def test_a_damaged_library_is_rebuilt_once(load, tmp_path, damage):
    load()
    [path] = tmp_path.glob("cache/*/*")
    path.write_bytes(damage(path.read_bytes()))
    assert load() == ""
    assert load(PATH="") == ""  # with no compiler to be found


def test_an_unwritable_cache_is_named_and_the_kernels_still_serve(load, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    said = load(tmp_path / "file")
    assert f"{tmp_path}/file/sgl-eagle3 cannot be used" in said and "XDG_CACHE_HOME" in said
    assert "gcc" not in said


def test_with_nowhere_to_build_the_compiler_is_not_blamed(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(library.VARIABLE, raising=False)
    monkeypatch.setattr(build.tempfile, "tempdir", str(tmp_path / "missing"))
    assert library.library.__wrapped__() is None
    assert "remedy: set TMPDIR" in caplog.text
