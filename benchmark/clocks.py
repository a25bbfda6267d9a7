"""Once imported in a server, clocks each phase of its scheduler, for run_profile.py.

/server_info then has the seconds and counts since it was last asked, under `clocks`.
"""

import collections
import functools
import pkgutil
import time

OURS, STOCK = "sgl_eagle3_srt", "sglang.srt"
WORKERS = f"{STOCK}.speculative.eagle_worker_v2"
SCHEDULER = f"{STOCK}.managers.scheduler:Scheduler"
FAST_PATH = f"{OURS}.cpu.adaptive.fast_path:CpuFastPath"
# A phase's time leaves out that of the phases within it.
PHASES = {
    f"{STOCK}.managers.tp_worker:TpModelWorker.forward_batch_generation": "target",
    f"{WORKERS}:EAGLEWorkerV2.verify": "target",
    f"{FAST_PATH}.draft_and_verify": "target",
    f"{WORKERS}:EagleDraftWorker.draft": "draft",
    f"{FAST_PATH}._drafted": "draft",
    f"{WORKERS}:EagleDraftWorker._draft_extend_for_prefill": "extend",
    f"{WORKERS}:EagleDraftWorker._draft_extend_for_decode": "extend",
    f"{OURS}.adaptive.draft_worker:AdaptiveDraftWorker._draft_extend_for_prefill": "extend",
    f"{OURS}.adaptive.draft_worker:AdaptiveDraftWorker.extend_or_postpone": "extend",
    f"{OURS}.adaptive.merger:DraftMerger.start_texts": "lookup",
    f"{OURS}.adaptive.merger:DraftMerger.merge": "lookup",
    f"{OURS}.adaptive.merger:DraftMerger.note_accepted": "lookup",
    f"{OURS}.adaptive.draft_worker:AdaptiveDraftWorker.merge": "governor",
    f"{OURS}.adaptive.governor:Governor.before_decode": "governor",
    f"{OURS}.adaptive.governor:Governor.on_step_end": "governor",
    f"{OURS}.cpu.kernels.graph:Graph.replay": "{} graph",
}


class Clocks:
    def __init__(self) -> None:
        self.totals: collections.Counter[str] = collections.Counter()
        self.open, self.since, self.kind = ["scheduler"], time.perf_counter(), "decode"

    def lap(self) -> None:
        now = time.perf_counter()
        self.totals[f"{self.kind}: {self.open[-1]}"] += now - self.since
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
        self.kind = "decode" if batch.forward_mode.is_decode() else "prefill"
        self.totals[f"{self.kind} batches"] += 1
        return original(scheduler, batch, *args, **kwargs)

    def report(self, original, *args, **kwargs):
        totals, self.totals = self.totals, collections.Counter()
        reply = original(*args, **kwargs)
        reply.internal_state["clocks"] = dict(totals)
        self.since = time.perf_counter()
        return reply

    def idle(self, original, *args, **kwargs):
        """Waiting for the first request of a run, or after the last, is no part of it."""
        self.lap()
        original(*args, **kwargs)
        self.since = time.perf_counter()


def wrap(target: str, around) -> None:
    owner, name = target.rsplit(".", 1)
    cls = pkgutil.resolve_name(owner)
    original = getattr(cls, name)
    setattr(cls, name, functools.wraps(original)(lambda *a, **k: around(original, *a, **k)))


clocks = Clocks()
for target, phase in PHASES.items():
    wrap(target, functools.partial(clocks.timed, phase))
wrap(f"{SCHEDULER}.run_batch", clocks.run_batch)
wrap(f"{SCHEDULER}.get_internal_state", clocks.report)
wrap(f"{SCHEDULER}.on_idle", clocks.idle)
