"""Installs from a wheel, an sdist and a git URL, each into a new environment elsewhere."""

import functools
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")
SITE = Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)


def run(*command, cwd, status=0):
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def source_files():
    return run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).split()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """`installed(source)` gives the folder of an environment, which is made on first use."""
    folder = tmp_path_factory.mktemp("installs")
    copy = folder / "source"
    for name in filter(lambda name: (ROOT / name).exists(), source_files()):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    # The wheel is built from the sdist, so it also shows that the sdist is whole.
    run(UV, "build", "--python", sys.executable, "--out-dir", folder, cwd=copy)
    [wheel], [sdist] = folder.glob("*-py3-none-any.whl"), folder.glob("*.tar.gz")
    sources = {"wheel": wheel, "sdist": sdist, "git": f"git+{copy.as_uri()}"}

    @functools.cache
    def install(source):
        if source == "git":
            commit_all(copy)
        run(UV, "venv", "--python", sys.executable, f"from-{source}", cwd=folder)
        run(UV, "pip", "install", "--python", f"from-{source}", sources[source], cwd=folder)
        return folder / f"from-{source}"

    return install


def commit_all(folder):
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "copy"]):
        run("git", *command, cwd=folder)


@pytest.mark.parametrize(
    "source", ["wheel", *(pytest.param(name, marks=pytest.mark.slow) for name in ("sdist", "git"))]
)
def test_the_base_install_is_whole_and_checks_without_torch(installed, source, target, head):
    home = installed(source)
    for name in source_files():
        if name.startswith(("sgl_eagle3/", "python/")) and (ROOT / name).exists():
            found = home / SITE / name.removeprefix("python/")
            assert found.read_bytes() == (ROOT / name).read_bytes()
    assert not (home / SITE / "torch").exists()
    said = run(home / "bin/sgl-eagle3", "check", target.folder, head.folder, "--json", cwd=home)
    report = json.loads(said)
    assert (report["verdict"], report["findings"]) == ("ok", [])
    assert report["plan"]["taps"] == list(head.plan.taps)


def test_a_command_names_its_missing_extra(installed, target, head):
    home, pair = installed("wheel"), (target.folder, head.folder)
    commands = [
        ("serve", "demo"),
        ("serve", "bench", *pair),
        ("train", "probe", *pair),
        ("train", "train", target.folder, "--prompts", "prompts.txt", "--out", "out"),
    ]
    for extra, *command in commands:
        said = run(home / "bin/sgl-eagle3", *command, cwd=home, status=1)
        assert f"pip install 'sgl-eagle3[{extra}]'" in said


@pytest.mark.slow
def test_the_demo_runs_from_the_wheel(installed):
    home = installed("wheel")
    # SGLang and torch are borrowed, since they take 10 GB. The wheel's own files come first.
    (home / SITE / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    try:
        head = run(home / "bin/sgl-eagle3", "demo", "--print-head", cwd=home)
        assert head.startswith(str(home))
        assert "sgl-eagle3" in run(home / "bin/sgl-eagle3", "demo", cwd=home)
    finally:
        (home / SITE / "borrowed.pth").unlink()
