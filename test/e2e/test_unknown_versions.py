"""Versions of SGLang that the plugin was not written for. `make test-slow` installs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import eagle

pytestmark = pytest.mark.slow

SCRIPT = """
import argparse, json
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sgl_eagle3_srt.compat import tier

load_plugins()
ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
parsed = parser.parse_args("--model-path x --eagle3-on-fault error --eagle3-lookup on".split())
print(json.dumps([parsed.eagle3_on_fault, tier.states]))
"""


def on(version):
    folder = Path(sys.prefix, f"sglang-{version}")
    if not folder.exists():
        pytest.skip(f"`make test-slow` installs SGLang {version}")
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


@pytest.mark.parametrize(
    ("version", "live", "off"),
    [
        ("0.5.12", {"flags", "flag_values", "on_fault"}, {"launch", "speculative"}),
        ("0.5.18", {"flags", "flag_values", "on_fault"}, {"launch", "speculative"}),
        ("0.5.22", {"flags", "launch", "server_info", "tree_window", "cpu"}, {"speculative"}),
    ],
)
def test_what_fits_stays_on_and_the_rest_takes_one_line(version, live, off):
    command = [sys.executable, "-c", SCRIPT]
    run = subprocess.run(command, env=os.environ | on(version), capture_output=True, text=True)
    assert run.returncode == 0 and "Traceback" not in run.stderr, run.stderr
    on_fault, states = json.loads(run.stdout.splitlines()[-1])
    assert on_fault == "error"
    assert {name: states[name] for name in live | off} == {
        name: name in live for name in live | off
    }
    [line] = [line for line in run.stderr.splitlines() if "sgl-eagle3" in line]
    assert version in line and all(name in line for name in off)


def test_on_0_5_22_a_misfit_is_still_refused_and_the_server_answers(launch, target, head_of):
    misfit = head_of("llama", updates=0, target_hidden_size=96, hidden_size=48, embedding="head")
    with launch(*eagle.flags(target, misfit), *eagle.LOOKUP, env=on("0.5.22"), cold=True) as server:
        eagle.assert_lossless(server, target)
        assert (eagle.status(server)["mode"], eagle.codes(server)) == ("plain", ["fc-width"])
        assert "Traceback" not in server.log
