"""Lets a rehearsal profile: SGLang asks the CPU platform for an activity that it does not name."""

import torch
from sglang.srt.platforms import current_platform


def install() -> None:
    if current_platform.is_out_of_tree():
        current_platform.get_torch_profiler_activity_str = lambda: "CPU"
        current_platform.get_torch_profiler_activity = lambda: torch.profiler.ProfilerActivity.CPU
