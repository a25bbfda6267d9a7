"""Where the time of one decode step goes, by SGLang's own profiler."""

import gzip
import json
from collections import Counter
from pathlib import Path

import httpx

from gpu_kit.ledger import Facts
from gpu_kit.rig import ON_CUDA
from sgl_eagle3.bench.turns import new_salt
from sgl_eagle3.servers.client import Sampling, TokenIds
from sgl_eagle3.servers.server import Server
from support.eagle import ADMIN

# The usual profiler restarts between prefill and decode, inside an open span, on which torch then
# writes to freed memory. This one can leave the prefill out.
ONE_STAGE = {"SGLANG_PROFILE_V2": "1"}
_STEPS, _TOKENS, _SHOWN = 8, 200, 12
_WORK = ("kernel", "gpu_memcpy", "gpu_memset") if ON_CUDA else ("cpu_op",)


def profile_step(server: Server, prompt: TokenIds, folder: Path) -> Facts:
    """The mean of a few steps of one request. The profiler slows the host's part down."""
    settings = {
        "output_dir": str(folder),
        "num_steps": _STEPS,
        "profile_by_stage": True,
        "profile_stages": ["decode"],
        "with_stack": False,
        "activities": ["CPU", "GPU"] if ON_CUDA else ["CPU"],
    }
    key = {"Authorization": f"Bearer {ADMIN[1]}"}
    url = f"{server.url}/start_profile"
    httpx.post(url, json=settings, headers=key, timeout=60, trust_env=False).raise_for_status()
    # The scheduler writes the trace between two steps, and so before the answer ends.
    server.answer(prompt, _TOKENS, new_salt(), Sampling(ignore_eos=True))
    [trace] = folder.glob("*decode*.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    work = [event for event in events if event.get("cat") in _WORK]
    calls = Counter(e["name"] for e in events if e.get("cat") in ("cuda_runtime", "cuda_driver"))
    busy: Counter[str] = Counter()
    for event in work:
        busy[event["name"][:80]] += event["dur"] / 1000 / _STEPS
    span = max(e["ts"] + e["dur"] for e in work) - min(e["ts"] for e in work)
    return {
        "ms": span / 1000 / _STEPS,
        "kernels": len(work) / _STEPS,
        "kernels_ms": busy.total(),
        "longest_ms": dict(busy.most_common(_SHOWN)),
        "host_calls": {name: count / _STEPS for name, count in calls.most_common(_SHOWN)},
    }
