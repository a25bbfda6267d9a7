"""The tiers against the installed SGLang: each applies, and each stands down alone."""

import dataclasses
import json
import re
import subprocess
import sys

import pytest

from support import source_scan

pytestmark = pytest.mark.both_versions

ONLY_ON_0_5_23 = (
    *("context_len", "sampling_softmax", "need_top_p_sampling"),
    *("acc_additive_penalties", "acc_scaling_penalties"),
)

# SGLang is imported once; each case then runs in a fork of its own.
SCRIPT = """
import dataclasses, gc, json, logging, os, sys
from sglang.srt.plugins import hook_registry, load_plugins
from sgl_eagle3_srt import plugin
from sgl_eagle3_srt.compat import hooks, tier, versions

def run(case, change):
    if os.fork() == 0:
        messages = []
        logging.getLogger().addHandler(handler := logging.Handler(logging.WARNING))
        handler.emit = lambda record: messages.append([record.levelname, handler.format(record)])
        change()
        load_plugins()
        patched = sorted(hook_registry.HookRegistry._patched)
        print("result", json.dumps({case: [tier.states, patched, messages]}), flush=True)
        os._exit(0)
    os.wait()

def remove(target):
    owner, name = target.rsplit(".", 1)
    owner = hooks.theirs(owner)
    delattr(next(base for base in getattr(owner, "__mro__", [owner]) if name in vars(base)), name)

os.environ["SGLANG_PLUGINS"] = "sgl_eagle3"  # one of SGLang's dependencies brings hooks too
hook_registry._propagate_patch = lambda *_: 0  # slow, and nothing is served here
wanted = plugin.wanted(on_cpu=True, is_enabled=True)
for each in wanted:
    each.misfit()
gc.freeze()
print("result", json.dumps({"tiers": {
    each.name: {"needs": each.needs, "modules": each.modules.split(), "seams": [
        {"kind": type(seam).__name__} | dataclasses.asdict(seam) for seam in each.seams()
    ]} for each in wanted
}}), flush=True)
run("intact", lambda: None)
for each in wanted:
    if seams := each.seams():
        run(each.name, lambda: remove(seams[-1].target))
run("import", lambda: sys.modules.update({"sgl_eagle3_srt.adaptive.memory": None}))
reducer = "srt.distributed.device_communicators.custom_all_reduce_v2.CustomAllReduceV2"
pending = [name for name in versions.PENDING_INPUTS if hooks.Attributes(reducer, name).holds()]
print("result", json.dumps({"pending": pending}), flush=True)
run("parameter", lambda: setattr(
    hooks.theirs("srt.model_loader.utils"), "get_model_architecture", lambda config: None
))
run("attribute", lambda: setattr(
    hooks.theirs(versions.REQUEST.removesuffix(".Req")), "Req", type("Req", (), {"kv": None})
))
"""


@dataclasses.dataclass
class Outcome:
    states: dict
    patched: list
    messages: list

    @property
    def off(self):
        return {name for name, is_on in self.states.items() if not is_on}


@pytest.fixture(scope="module")
def results():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert output.returncode == 0, output.stderr
    lines = [line.split(" ", 1)[1] for line in output.stdout.splitlines() if line[:7] == "result "]
    return {name: found for line in lines for name, found in json.loads(line).items()}


@pytest.fixture(scope="module")
def tiers(results):
    return results["tiers"]


def hooked(tiers, names):
    seams = [seam for name in names for seam in tiers[name]["seams"]]
    return sorted({f"sglang.{s['target']}" for s in seams if s["kind"] in ("Around", "Replace")})


def test_every_tier_applies(results, tiers):
    intact = Outcome(*results["intact"])
    assert (intact.states, intact.messages) == (dict.fromkeys(tiers, True), [])
    assert intact.patched == hooked(tiers, tiers)


def test_a_lost_name_costs_only_the_tiers_that_need_it(results, tiers):
    for name in (name for name, tier in tiers.items() if tier["seams"]):
        outcome, lost = Outcome(*results[name]), tiers[name]["seams"][-1]["target"]
        expected = set()
        for other, tier in tiers.items():
            uses = any(f"{seam['target']}.".startswith(f"{lost}.") for seam in tier["seams"])
            if uses or expected.intersection(tier["needs"]):
                expected.add(other)
        assert outcome.off == expected, name
        assert outcome.patched == hooked(tiers, tiers.keys() - expected), name
        [(level, line)] = outcome.messages
        assert level == ("ERROR" if "launch" in expected else "WARNING")
        assert "\n" not in line and all(other in line for other in expected)
        assert lost.rpartition(".")[2] in line


@pytest.mark.parametrize(
    ("case", "tier", "named"),
    [
        ("parameter", "speculative", "get_model_architecture: it no longer takes model_config"),
        ("attribute", "corrections", "Req: it no longer has rid"),
        ("import", "adaptive", "adaptive (an import: "),
    ],
)
def test_so_does_a_lost_parameter_attribute_or_import(results, case, tier, named):
    outcome = Outcome(*results[case])
    assert tier in outcome.off and outcome.states["launch"] and outcome.states["flags"]
    assert named in outcome.messages[0][1]


def test_the_fallback_knows_where_the_all_reduce_keeps_its_addresses(results):
    assert results["pending"]


def test_every_hook_belongs_to_a_tier(tiers):
    hooking = {
        ".".join(path.relative_to(source_scan.ROOT).with_suffix("").parts)
        for path in source_scan.ROOT.rglob("*.py")
        if re.search(r"^@(Around|Replace|Resolution|SetUp|Supply)\(", path.read_text(), re.M)
    }
    assert hooking == {module for tier in tiers.values() for module in tier["modules"]}


def test_every_name_that_the_source_relies_on_is_listed(tiers):
    def listed(name):
        tier = tiers[name]
        words = set(re.findall(r"\w+", json.dumps(tier["seams"])))
        return words.union(*map(listed, tier["needs"]))

    folders = {
        "models": ["speculative"],
        "cpu/adaptive": ["cpu_adaptive"],
        "live": ["live", "keys", "trainer"],
    }
    # What only the corrections of 0.5.23 rely on is listed only there.
    is_old = "penalizer_orchestrator" in listed("corrections")
    other_versions = () if is_old else ONLY_ON_0_5_23
    unlisted = {}
    for path in source_scan.ROOT.rglob("*.py"):
        module = path.relative_to(source_scan.ROOT).with_suffix("")
        folder, dotted = str(module.parent), ".".join(module.parts)
        if folder in ("base", "compat", "cpu/kernels", "."):
            continue
        owners = folders.get(folder, [folder])
        if folder == "workarounds":
            owners = [name for name in tiers if dotted in tiers[name]["modules"]]
            owners = owners or ["corrections"]  # it has no hook of its own
        names = source_scan.relied_on(path, per_step=folder.endswith(("adaptive", "live")))
        if missing := names.difference(*map(listed, owners), other_versions):
            unlisted[dotted] = sorted(missing)
    assert unlisted == {}
