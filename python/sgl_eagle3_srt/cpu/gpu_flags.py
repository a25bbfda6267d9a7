"""Lets a production launch line run on the CPU platform, with a finding for each change."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from sgl_eagle3.check import Launch
from sgl_eagle3.check.cpu_flags import repair_cpu_flags
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.errors import shown
from sgl_eagle3_srt.base.reporting import log_findings
from sgl_eagle3_srt.base.status import status_of
from sgl_eagle3_srt.cpu.activation import NAME


def set_aside(server_args: Any, step: Callable[[Any], None]) -> None:
    """Just before SGLang picks a CPU's attention, which it does only where no flag names one."""
    args, found = resolving_view(server_args), Findings()
    launch = Launch.from_server_args(args)
    changes = repair_cpu_flags(launch, args.speculative_algorithm is not None, found)
    if args.moe_runner_backend not in ("auto", "triton"):
        changes["moe_runner_backend"] = "auto"
        experts = f"--moe-runner-backend {shown(args.moe_runner_backend)}"
        found.repaired("backend", f"using torch's experts, not {experts}", remedy="none needed")
    if changes:
        declare_resolution(server_args, NAME, **changes)
    status = status_of(server_args)
    known = status.findings if status else []  # the check of an EAGLE3 launch has seen most
    news = [finding for finding in found if finding not in known]
    known += news
    log_findings(news)
    step(server_args)
