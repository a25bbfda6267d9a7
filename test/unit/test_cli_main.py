import io
import subprocess
import sys
import types

import pytest

from sgl_eagle3 import __version__
from sgl_eagle3.cli.main import main, parse_arguments
from sgl_eagle3.errors import UserError


@pytest.fixture
def command(monkeypatch):
    """A command of the test's own, in the place of `bench`."""
    module = types.ModuleType("sgl_eagle3.cli.bench", "Do a job.")

    def add_arguments(parser):
        parser.add_argument("target")
        parser.add_argument("--json", action="store_true")

    module.add_arguments = add_arguments
    module.run = lambda args: 7
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def test_status_is_the_commands(command):
    assert main(["bench", "model"]) == 7


def test_launch_flags_keep_their_order_and_are_not_abbreviations(command):
    command.TAKES_LAUNCH_FLAGS = True
    args = parse_arguments(["bench", "model", "--tp", "2", "--js", '{"a": 1}', "--dtype=half"])
    assert (args.target, args.json) == ("model", False)
    assert args.launch_flags == ["--tp", "2", "--js", '{"a": 1}', "--dtype=half"]


@pytest.mark.parametrize(
    ("takes_launch_flags", "argv"),
    [(False, ["bench", "model", "--tp", "2"]), (True, ["bench", "--tp", "2", "model"])],
)
def test_misplaced_flags_are_wrong_usage(command, takes_launch_flags, argv):
    command.TAKES_LAUNCH_FLAGS = takes_launch_flags
    with pytest.raises(SystemExit) as exit:
        main(argv)
    assert exit.value.code == 2


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("train T --prompts p --out o --epochs 2 --taps 1 2", " after --taps"),
        ("train T --prompts p --out o --taps 1 2 3 --engine sglang --tp-size 2", " after --taps"),
        ("bench T H --limit 4 --concurrency 1 4", " after --concurrency"),
        ("init T --out o --taps 1 2", " after --taps"),
        ("bench T H other", ""),
    ],
)
def test_a_word_too_many_is_laid_to_the_flag_before_it(line, place, capsys):
    with pytest.raises(SystemExit) as exit:
        parse_arguments(line.split())
    assert exit.value.code == 2
    assert f"error: a word too many{place};" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("failure", "status", "stderr"),
    [
        (UserError("no \x1b[2J file", "add it"), 1, "error: no \\x1b[2J file\n  remedy: add it\n"),
        (
            ModuleNotFoundError(name="torch"),
            1,
            "error: this command needs torch, which is missing\n"
            "  remedy: pip install 'sgl-eagle3[train]'\n",
        ),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_failures_have_no_traceback(command, capsys, failure, status, stderr):
    def run(args):
        raise failure

    command.run = run
    assert main(["bench", "model"]) == status
    assert tuple(capsys.readouterr()) == ("", stderr)


def test_every_command_loads_without_a_heavy_import():
    command = [sys.executable, "-X", "importtime", "-m", "sgl_eagle3", "--version"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == f"sgl-eagle3 {__version__}\n"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "transformers", "sglang"}


def test_text_that_the_terminal_cannot_encode_is_escaped(command, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    command.run = lambda args: print(args.target) or 0
    assert main(["bench", "café"]) == 0
    terminal.flush()
    assert terminal.buffer.getvalue() == b"caf\\xe9\n"
