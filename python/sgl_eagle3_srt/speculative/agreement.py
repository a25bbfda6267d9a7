"""Nodes resolve their arguments apart, so the ranks compare them before any weights load."""

from dataclasses import dataclass, fields, replace
from typing import Any

from sglang.srt.runtime_context import (
    attention_backends,
    get_context,
    get_exec,
    get_schedule,
    get_spec,
)

from sgl_eagle3.check import Finding, Plan
from sgl_eagle3_srt.base.status import Status
from sgl_eagle3_srt.base.tp_group import TpGroup
from sgl_eagle3_srt.compat import tier
from sgl_eagle3_srt.compat.protocols import Scheduler
from sgl_eagle3_srt.speculative import fallback

# These may differ between ranks that serve the same head, or are compared on their own.
_LOCAL = (
    *("memory", "dialect", "unused_tensors", "taps_from", "token_map"),
    *("recommended", "recommended_largest"),
)


@dataclass(frozen=True)
class _Resolved:
    status: Status
    target_backends: tuple[str, str]  # prefill, decode
    draft_backend: str | None
    page_size: int
    # What speculation changes, and what ranks must share to batch and capture in step.
    scheduling: dict[str, Any]
    tiers: dict[str, bool]


def agree(scheduler: Scheduler, status: Status, group: TpGroup) -> None:
    schedule = get_schedule()
    scheduling = {
        "max_running_requests": schedule.max_running_requests,
        "enable_mixed_chunk": schedule.enable_mixed_chunk,
        "disable_overlap_schedule": schedule.disable_overlap_schedule,
        "cuda_graph_config": get_exec().graph.cuda_graph_config,
    }
    draft_backend = get_spec().speculative_draft_attention_backend
    mine = _Resolved(
        status, attention_backends(), draft_backend, schedule.page_size, scheduling, tier.states
    )
    everyone = group.all_gather(mine)
    if conflict := _backend_conflict(everyone):
        group.stop(conflict.render())
    status.lookup = all(resolved.status.lookup for resolved in everyone)
    status.governor = all(resolved.status.governor for resolved in everyone)

    caps = [resolved.scheduling["max_running_requests"] for resolved in everyone]
    if all(caps) and len(set(caps)) > 1:  # the governor raises it as far as each node has room
        get_context().override("sgl_eagle3.agreement", max_running_requests=min(caps))

    plain = [rank for rank, resolved in enumerate(everyone) if resolved.status.plain]
    if len(plain) == len(everyone):
        return
    if plain:
        first = everyone[plain[0]]
        get_context().override("sgl_eagle3.agreement", **first.scheduling)
        scheduler.enable_overlap = not first.scheduling["disable_overlap_schedule"]
        errors = [finding for finding in first.status.findings if finding.level == "error"]
        where = f"\nfound on rank {', '.join(map(str, plain))}"
        findings = [replace(error, message=error.message + where) for error in errors]
        fallback.to_plain(scheduler, status, group, findings)
    elif difference := _difference(everyone):
        fallback.to_plain(scheduler, status, group, [difference])


def _backend_conflict(everyone: list[_Resolved]) -> Finding | None:
    # A node that is already plain had no tree to choose for, so only its page size must match.
    drafting = [resolved for resolved in everyone if not resolved.status.plain]
    compared = drafting or everyone
    targets = {resolved.target_backends for resolved in compared}
    drafts = {resolved.draft_backend for resolved in compared}
    pages = {resolved.page_size for resolved in everyone}
    if len(targets) == len(drafts) == len(pages) == 1:
        return None
    lines = [
        f"rank {rank}: prefill {r.target_backends[0]}, decode {r.target_backends[1]}, "
        f"draft {r.draft_backend or 'the same'}, page size {r.page_size}"
        for rank, r in enumerate(everyone)
    ]
    portable = fallback.portable_backend()
    return Finding(
        "backend-conflict",
        "error",
        "\n".join(["the nodes chose different attention backends", *lines]),
        f"launch every node with --attention-backend {portable} "
        f"--speculative-draft-attention-backend {portable} --page-size {min(pages)}",
    )


def _difference(everyone: list[_Resolved]) -> Finding | None:
    first = _compared(everyone[0])
    for rank, other in enumerate(map(_compared, everyone)):
        if lines := [
            f"{name} is {first.get(name)} on rank 0, and {other.get(name)} on rank {rank}"
            for name in first | other
            if first.get(name) != other.get(name)
        ]:
            headline = "the nodes differ in their heads, their flags or their SGLang"
            message = "\n".join([headline, *lines])
            return Finding("plan-conflict", "error", message, "give every node the same of each")
    return None


def _compared(resolved: _Resolved) -> dict[str, Any]:
    names = [f.name for f in fields(Plan) if f.name not in _LOCAL and "backend" not in f.name]
    tiers = {f"tier {name}": "live" if is_on else "off" for name, is_on in resolved.tiers.items()}
    return {name: getattr(resolved.status.plan, name, None) for name in names} | tiers
