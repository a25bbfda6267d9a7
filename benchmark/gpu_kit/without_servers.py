"""The tests of kernels and graphs in test/gpu, and the memory that training takes."""

import functools
import json
from xml.etree import ElementTree

from gpu_kit.ledger import Facts, Stage
from gpu_kit.rig import ROOT, Rig

_TESTS = ROOT / "test" / "gpu"
_MEMORY = ("loss_memory", "step_memory")


def stage(rig: Rig) -> Stage:
    cases = {"tests": functools.partial(_run_tests, rig)}
    cases |= {name: functools.partial(_run_benchmark, rig, name) for name in _MEMORY}
    return Stage.of("kernels", "Triton kernels and graphs against torch; training memory", cases)


def _run_tests(rig: Rig) -> Facts:
    report = rig.new_folder() / "tests.xml"
    options = (f"--confcutdir={_TESTS}", f"--junitxml={report}", "-p", "no:cacheprovider")
    status, output = rig.python("-m", "pytest", _TESTS, *options)
    if not report.exists():
        return {"problems": [f"pytest did not run: {output[-200:]}"]}
    tests = {}
    for case in ElementTree.parse(report).iter("testcase"):
        ends = (f"{end.tag}: {end.get('message')}" for end in case if end.get("message"))
        tests[case.get("name")] = next(ends, "passed").partition("\n")[0]
    failed = [f"{name}: {end}" for name, end in tests.items() if end.startswith(("fail", "error"))]
    return {"tests": tests, "problems": failed or [f"pytest exited with {status}"] * bool(status)}


def _run_benchmark(rig: Rig, name: str) -> Facts:
    folder, small = rig.new_folder(), ["--small"] * rig.rehearses
    rig.succeeding(ROOT / "benchmark" / f"{name}.py", *small, BENCHMARK_RESULTS=str(folder))
    return {"peaks": json.loads((folder / f"{name}.json").read_text())["peaks"]}
