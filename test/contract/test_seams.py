"""The plugin against the installed SGLang: all hooks apply, or none does."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.both_versions

# SGLang is imported once; each case then runs in a fork of its own.
SCRIPT = """
import json, logging, os, sys
from sglang.srt.managers import scheduler
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.speculative import eagle_utils, eagle_worker_v2
from sgl_eagle3_srt import hooks, plugin, seams

def intact():
    pass

def renamed():
    del eagle_worker_v2._select_spec_graph_runner_cls

def other_parameters():
    sys.modules["sglang.srt.model_loader.utils"].get_model_architecture = lambda config: None

os.environ["SGLANG_PLUGINS"] = "sgl_eagle3"  # one of SGLang's dependencies brings hooks too
hooks.broken(seams.EAGLE3 + seams.CPU_PLATFORM)
for change in (intact, renamed, other_parameters):
    if os.fork() == 0:
        messages = []
        logging.getLogger().addHandler(handler := logging.Handler(logging.ERROR))
        handler.emit = lambda record: messages.append(record.getMessage())
        change()
        load_plugins()
        print("result", json.dumps({change.__name__: {
            "wanted": [f"sglang.{seam.target}" for seam in plugin.applied
                       if isinstance(seam, hooks.Around | hooks.Replace)],
            "patched": sorted(HookRegistry._patched),
            "supplied": eagle_utils.top_k_renorm_prob is not None,
            "errors": messages,
        }}), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.fixture(scope="module")
def outcomes():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    lines = [line.split(" ", 1)[1] for line in output.stdout.splitlines() if line[:7] == "result "]
    assert len(lines) == 3, output.stderr
    return {name: found for line in lines for name, found in json.loads(line).items()}


def test_every_hook_applies(outcomes):
    intact = outcomes["intact"]
    assert intact["errors"] == [] and intact["supplied"]
    assert len(intact["wanted"]) > 30 and intact["patched"] == sorted(set(intact["wanted"]))


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("renamed", "_select_spec_graph_runner_cls: AttributeError"),
        ("other_parameters", "get_model_architecture: TypeError: it no longer takes model_config"),
    ],
)
def test_one_broken_seam_leaves_sglang_untouched_and_is_named(outcomes, case, named):
    [error] = outcomes[case]["errors"]
    assert "no hooks applied" in error and named in error
    assert outcomes[case]["patched"] == [] and not outcomes[case]["supplied"]
