"""What the benchmarks share: the machine's description, peak memory, and the results folder."""

import json
import multiprocessing
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(os.environ.get("BENCHMARK_RESULTS") or Path(__file__).parent / "results")
GIB = 1 << 30
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in cpuinfo if line.startswith("model name"))
    return {
        "cpu": next(models, platform.machine()),
        "vector_instructions": torch.backends.cpu.get_cpu_capability(),
        "cpus_available": len(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if DEVICE.type == "cuda" else None,
    }


def peak_growth(work: Callable[[], object]) -> int:
    """Bytes by which `work` raises the allocated memory of a GPU, or else the resident memory."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = _high_water_mark()
    work()
    return _high_water_mark() - before


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that one measurement cannot reuse memory that another has freed."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def save(name: str, results: dict[str, Any]) -> None:
    RESULTS.mkdir(exist_ok=True)
    text = json.dumps({"version": 1, "hardware": hardware(), **results}, indent=2)
    (RESULTS / f"{name}.json").write_text(text + "\n")


def _high_water_mark() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
