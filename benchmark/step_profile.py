"""Where a decode step's time goes at batch 1, beside the floor that memory bandwidth sets.

Each server is this script again, with a clock on each phase. Writes results/step_profile.json.
"""

import collections
import functools
import json
import os
import pkgutil
import runpy
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
from machine import save

from sgl_eagle3.bench.contenders import Lineup, started
from sgl_eagle3.bench.rounds import MAX_NEW_TOKENS, answer_all, new_salt
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.cli.demo import HEAD, TARGET
from sgl_eagle3.prompts import builtin_prompts
from sgl_eagle3.servers.server import Server, spawn_group, wait_until_ready

VARIABLE = "STEP_PROFILE"  # the file that a server writes its clocks to
OURS, STOCK = "sgl_eagle3_srt", "sglang.srt"
WORKERS = f"{STOCK}.speculative.eagle_worker_v2"
# A phase's time leaves out that of the phases within it.
PHASES = {
    f"{STOCK}.managers.tp_worker:TpModelWorker.forward_batch_generation": "target",
    f"{WORKERS}:EAGLEWorkerV2.verify": "target",
    f"{WORKERS}:EagleDraftWorker.draft": "draft",
    f"{WORKERS}:EagleDraftWorker._draft_extend_for_decode": "extend",
    f"{OURS}.cpu.adaptive.fast_path:CpuFastPath.draft_and_verify": "target",
    f"{OURS}.cpu.adaptive.fast_path:CpuFastPath._drafted": "draft",
    f"{OURS}.cpu.adaptive.fast_path:CpuFastPath.extend": "extend",
    f"{OURS}.adaptive.merger:DraftMerger.merge": "lookup",
    f"{OURS}.adaptive.merger:DraftMerger.note_accepted": "lookup",
    f"{OURS}.cpu.kernels.graph:Graph.replay": "{} graph",
}


class Clocks:
    def __init__(self) -> None:
        self.totals, self.step = collections.Counter(), collections.Counter()
        self.open, self.since, self.decodes = ["scheduler"], time.perf_counter(), False

    def lap(self) -> None:
        now = time.perf_counter()
        self.step[self.open[-1]] += now - self.since
        self.since = now

    def timed(self, phase, original, *args, **kwargs):
        self.lap()
        self.open.append(phase.format(self.open[-1]))
        try:
            return original(*args, **kwargs)
        finally:
            self.lap()
            self.open.pop()

    def run_batch(self, original, scheduler, batch, *args, **kwargs):
        self.lap()
        decodes = batch.forward_mode.is_decode()
        if decodes and self.decodes:  # a request's last step would count the wait for the next
            self.totals.update(self.step, steps=1)
        self.step, self.decodes = collections.Counter(), decodes
        return original(scheduler, batch, *args, **kwargs)

    def report(self, original, *args, **kwargs):
        Path(os.environ[VARIABLE]).write_text(json.dumps(self.totals))
        self.totals.clear()
        return original(*args, **kwargs)


def wrap(target: str, around) -> None:
    owner, name = target.rsplit(".", 1)
    cls = pkgutil.resolve_name(owner)
    original = getattr(cls, name)
    setattr(cls, name, functools.wraps(original)(lambda *a, **k: around(original, *a, **k)))


def install_clocks() -> None:
    clocks, scheduler = Clocks(), f"{STOCK}.managers.scheduler:Scheduler"
    for target, phase in PHASES.items():
        wrap(target, functools.partial(clocks.timed, phase))
    wrap(f"{scheduler}.run_batch", clocks.run_batch)
    wrap(f"{scheduler}.get_internal_state", clocks.report)


def with_clocks(flags, env, log: Path):
    command = [sys.executable, __file__, *flags]
    return spawn_group(command, {**env, VARIABLE: str(log.with_suffix(".json"))}, log)


def profile(server: Server) -> dict[str, float]:
    prompts = [server.tokenize(conversation) for conversation in builtin_prompts()[:8]]
    for some in (prompts[:2], prompts):  # the first warms up
        answers = answer_all(server, some, 1, MAX_NEW_TOKENS, new_salt())
        server.info()
    totals = json.loads(server.log_path.with_suffix(".json").read_text())
    steps = totals.pop("steps")
    milliseconds = {phase: round(1000 * seconds / steps, 2) for phase, seconds in totals.items()}
    tokens = sum(len(each.token_ids) - 1 for each in answers) / (steps + len(answers))
    return milliseconds | {
        "step": round(1000 * sum(totals.values()) / steps, 2),
        "tokens": round(tokens, 2),
    }


def floor(target: Path) -> dict[str, float]:
    """The time to read the target's weights once, at the best rate of a plain sum."""
    weights = sum(file.stat().st_size for file in target.glob("*.safetensors"))
    data, times = torch.ones(1 << 28), []
    for _ in range(10):
        start = time.perf_counter()
        data.sum()
        times.append(time.perf_counter() - start)
    rate = data.nbytes / min(times)
    return {"gb_per_second": round(rate / 1e9, 1), "ms": round(1000 * weights / rate, 2)}


def main() -> None:
    target = local_folder(TARGET)
    lineup = Lineup.of(str(target), str(HEAD), ["--cuda-graph-bs-decode=1"])
    full_size = replace(lineup.ours, name="full size", env={"SGL_EAGLE3_GOVERNOR": "off"})
    results = {"floor": floor(target)}
    with started([lineup.plain, lineup.stock, full_size, lineup.ours], with_clocks) as servers:
        wait_until_ready(*servers)
        results |= {server.name: profile(server) for server in servers}
    save("step_profile", results)
    print(json.dumps(results, indent=2))


if __name__ == "__mp_main__":  # one of SGLang's own processes
    install_clocks()
elif __name__ == "__main__" and VARIABLE in os.environ:
    runpy.run_module("sglang.launch_server", run_name="__main__")
elif __name__ == "__main__":
    main()
