"""The draft's attention backend: the target's, unless the head needs what that one lacks."""

from dataclasses import replace

from sgl_eagle3.check.backend_table import PORTABLE, Needs, devices_of, obstacle
from sgl_eagle3.check.backends import DRAFT, phases, report_no_backend
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.errors import sanitized

_FLAG = "--speculative-draft-attention-backend"


def with_draft_backend(plan: Plan, launch: Launch, found: Findings) -> Plan:
    """`plan` has the target's backends, and gets the draft's."""
    if not launch.on_gpu or found.fatal:
        return plan
    needs, asked = _needs(plan, launch), launch.speculative_draft_attention_backend

    def fault(name: str | None, needs: Needs = needs) -> str | None:
        why = name and obstacle(name, needs, devices_of(launch), launch.kernels)
        return why and f"{sanitized(name)} {why}"

    # Without a flag of its own, each phase of the draft takes the target's backend for that phase.
    prefill, decode = (asked, asked) if asked else phases(plan)
    reason = fault(prefill, replace(needs, windowed_steps=False))
    reason = reason or fault(decode, replace(needs, prefill=False))
    if not reason:
        is_split = plan.prefill_attention_backend or plan.decode_attention_backend
        return replace(plan, draft_attention_backend=asked or (None if is_split else decode))

    _, targets = phases(plan)
    choice = targets if targets and not fault(targets) else PORTABLE
    if why := fault(choice):
        report_no_backend(found, f"for the draft, {reason}", why)
    else:
        remedy = f"launch with {_FLAG} {choice}"
        found.repaired(
            "backend",
            f"using {choice} attention for the draft",
            reason,
            remedy=remedy if asked else f"none needed; {_FLAG} {choice} does the same",
        )
    changed = (*plan.changed_backends, DRAFT)
    return replace(plan, draft_attention_backend=choice, changed_backends=changed)


def _needs(plan: Plan, launch: Launch) -> Needs:
    window = bool(plan.sliding_window or launch.speculative_draft_window_size)
    several_steps = plan.tree is None or plan.tree.steps > 1
    return Needs(
        window=window,
        windowed_steps=window and several_steps and launch.before_sglang_1,
        tree=plan.tree is not None and plan.tree.topk > 1,
        page_size=launch.page_size or 1,
        kv_dtype=launch.speculative_draft_kv_cache_dtype or launch.kv_cache_dtype,
        head_dim=plan.head_dim,
    )
