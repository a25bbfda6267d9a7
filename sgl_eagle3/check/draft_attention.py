"""Rules on the draft's attention: its backend and its window."""

from dataclasses import replace

from sgl_eagle3.check.backend_table import (
    BACKENDS,
    CPU_ATTENTION,
    FLASH_ATTENTION,
    PORTABLE,
    Needs,
    devices_of,
    obstacle,
)
from sgl_eagle3.check.backends import DRAFT, phases, report_no_backend
from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import Findings
from sgl_eagle3.launch.settings import RECOMMENDED_WINDOW, Launch

_FLAG = "--speculative-draft-attention-backend"

# Those whose drafting with a window the tests run, or at least construct.
_KNOWN_WITH_A_WINDOW = (CPU_ATTENTION, PORTABLE, *FLASH_ATTENTION, "flashinfer", "trtllm_mha")


def with_draft_backend(plan: Plan, launch: Launch, found: Findings) -> Plan:
    """The target's backend, which `plan` has, unless the head needs what that one lacks."""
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


def with_draft_window(plan: Plan, launch: Launch, found: Findings) -> Plan:
    """A recommended window takes the tree and the backends as they are, or is left out."""
    if plan.mla:
        return plan
    if flag := launch.speculative_draft_window_size:
        return replace(plan, draft_window=flag + 1)  # SGLang's count leaves out the token's own key
    window = plan.recommended_window if launch.takes_recommended_window else None
    if window and (why := _obstacle_to_window(plan, launch)):
        cure = f"for long prompts, add --speculative-draft-attention-backend {PORTABLE}; or "
        # A blank head has learned no window, and its successors learn as they are served.
        report = found.repaired if plan.blank else found.warning
        effect = "`learn` is slower" if plan.blank else "fewer drafts may be accepted"
        report(
            "window-unused",
            f"serving without the window of {window} that this head recommends",
            why,
            f"the output is the same, but {effect} after long prompts",
            remedy=f"{cure * launch.on_gpu}set {RECOMMENDED_WINDOW}=0 to go without",
        )
        window = None
    return replace(plan, draft_window=window)


def _obstacle_to_window(plan: Plan, launch: Launch) -> str | None:
    own = plan.draft_attention_backend or launch.speculative_draft_attention_backend
    if plan.target_mla and not own and launch.on_gpu:
        return "SGLang chooses the attention of an MLA target's draft by rules of its own"
    is_tree = plan.tree is not None and plan.tree.topk > 1
    # A backend that is not known yet is judged at launch.
    for name in filter(None, (own,) if own else phases(plan)):
        if name not in _KNOWN_WITH_A_WINDOW:
            return f"{sanitized(name)} is not known to draft with a window"
        if name in BACKENDS and launch.before_sglang_1 and not BACKENDS[name].windowed_steps:
            return f"{name} cannot draft with a window before SGLang 1.0.1"
        if name in FLASH_ATTENTION and is_tree:
            # SGLang hands it a request's branches as consecutive queries, and a window is causal.
            return f"with a window, {name} hides the newest keys from a tree's first branches"
    return None
