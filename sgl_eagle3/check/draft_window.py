"""The window to serve. A recommended one takes the backends as they are, or is left out."""

from dataclasses import replace

from sgl_eagle3.check.backend_table import BACKENDS, CPU_ATTENTION, FLASH_ATTENTION, PORTABLE
from sgl_eagle3.check.backends import phases
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import RECOMMENDED_WINDOW, Launch
from sgl_eagle3.checkpoint import Plan
from sgl_eagle3.errors import sanitized

# Those whose drafting with a window the tests run, or at least construct.
_KNOWN = (CPU_ATTENTION, PORTABLE, *FLASH_ATTENTION, "flashinfer", "trtllm_mha")


def with_draft_window(plan: Plan, launch: Launch, found: Findings) -> Plan:
    """`plan` has its tree and its backends, which stay as they are."""
    if plan.mla:
        return plan
    if flag := launch.speculative_draft_window_size:
        return replace(plan, draft_window=flag + 1)  # SGLang's count leaves out the token's own key
    window = plan.recommended_window if launch.takes_recommended_window else None
    if window and (why := _obstacle(plan, launch)):
        cure = f"for long prompts, add --speculative-draft-attention-backend {PORTABLE}; or "
        found.warning(
            "window-unused",
            f"serving without the window of {window} that this head recommends",
            why,
            "the output is the same, but fewer drafts may be accepted after long prompts",
            remedy=f"{cure * launch.on_gpu}set {RECOMMENDED_WINDOW}=0 to go without",
        )
        window = None
    return replace(plan, draft_window=window)


def _obstacle(plan: Plan, launch: Launch) -> str | None:
    own = plan.draft_attention_backend or launch.speculative_draft_attention_backend
    if plan.target_mla and not own and launch.on_gpu:
        return "SGLang chooses the attention of an MLA target's draft by rules of its own"
    is_tree = plan.tree is not None and plan.tree.topk > 1
    # A backend that is not known yet is judged at launch.
    for name in filter(None, (own,) if own else phases(plan)):
        if name not in _KNOWN:
            return f"{sanitized(name)} is not known to draft with a window"
        if name in BACKENDS and launch.before_sglang_1 and not BACKENDS[name].windowed_steps:
            return f"{name} cannot draft with a window before SGLang 1.0.1"
        if name in FLASH_ATTENTION and is_tree:
            # SGLang hands it a request's branches as consecutive queries, and a window is causal.
            return f"with a window, {name} hides the newest keys from a tree's first branches"
    return None
