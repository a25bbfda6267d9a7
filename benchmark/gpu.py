"""Runs the GPU tests and benchmarks that this machine allows, and writes results/gpu.json.

It needs torch, triton, transformers and pytest. With SGLang on CUDA, it runs servers too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

from machine import DEVICE, RESULTS, save

ROOT = Path(__file__).resolve().parents[1]
MEMORY = ("loss_memory", "step_memory")


def python(*arguments: object, **env: str) -> int:
    # From the checkout, so that the part without SGLang needs nothing installed.
    path = os.pathsep.join(map(str, (ROOT, ROOT / "python")))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.call(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path} | env)


def run_tests(scratch: Path, published: bool) -> dict[str, str]:
    report = scratch / "tests.xml"
    options = ["--confcutdir=test/gpu", f"--junitxml={report}"]
    python("-m", "pytest", "test/gpu", *options, TEST_PUBLISHED="1" * published)
    if not report.exists():
        raise SystemExit("pytest did not run; install it with: pip install pytest")
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        ends = (f"{end.tag}: {end.get('message')}" for end in case if end.get("message"))
        outcomes[case.get("name")] = next(ends, "passed").partition("\n")[0]
    return outcomes


def run_benchmark(name: str, scratch: Path) -> object:
    if DEVICE.type != "cuda":
        return "skipped: no CUDA device"
    if status := python(f"benchmark/{name}.py", BENCHMARK_RESULTS=str(scratch)):
        return f"failure: exit status {status}"
    return json.loads((scratch / f"{name}.json").read_text())["peaks"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--published", action="store_true", help="download and serve Llama-3.3-70B and gpt-oss"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = run_tests(Path(scratch), args.published)
        outcomes |= {name: run_benchmark(name, Path(scratch)) for name in MEMORY}
    packages = filter(find_spec, ("torch", "triton", "transformers", "sglang"))
    save("gpu", {"versions": {name: version(name) for name in packages}, "outcomes": outcomes})
    print(f"The report is {RESULTS / 'gpu.json'}.")
    sys.exit(any(str(outcome).startswith(("failure", "error")) for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
