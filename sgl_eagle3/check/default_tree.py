"""A tree gives way to a chain where the backend needs one, or does better with one by default."""

from dataclasses import replace

from sgl_eagle3.check.backend_table import BACKENDS
from sgl_eagle3.check.backends import phases
from sgl_eagle3.check.draft_window import with_draft_window
from sgl_eagle3.check.drafts import as_chain
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.checkpoint import Plan, Tree
from sgl_eagle3.errors import sanitized

# SGLang gives these pages of many tokens, on which it lets them verify no tree.
_PAGED = ("cutedsl_mla", "flashmla", "hpc_ops", "intel_xpu", "trtllm_mha", "trtllm_mla")


def with_chain_if_better(plan: Plan, launch: Launch, is_governed: bool, found: Findings) -> Plan:
    """`plan` has its backends, which stay as they are."""
    tree = plan.tree
    if tree is None or tree.topk == 1:
        return plan
    if name := _verifies_only_chains(plan, launch):
        return replace(plan, tree=as_chain(tree, f"{sanitized(name)} attention", found))
    if launch.speculative_eagle_topk is not None:
        return plan
    steps, tokens = launch.speculative_num_steps, launch.speculative_num_draft_tokens
    chain = Tree.chain(tokens - 1 if tokens and not steps else tree.steps)
    chained = replace(plan, tree=chain)
    if is_governed and "fa3" in phases(plan):
        reason = "fa3 verifies a length of its own for each request only in a chain"
    elif _window(chained, launch) != _window(plan, launch):
        reason = "a tree would cost the head its recommended window"
    elif not is_governed and plan.recommended and plan.recommended.topk == 1:
        reason = "the tree is for the governor, which is off"
    else:
        return plan
    if steps or tokens or not plan.recommended:  # else neither the user nor SGLang expects a tree
        found.repaired(
            "tree",
            f"drafting a chain, {chain}, instead of the tree {tree}",
            reason,
            remedy="none needed; --speculative-eagle-topk keeps a tree",
        )
    return chained


def _verifies_only_chains(plan: Plan, launch: Launch) -> str | None:
    """Among the backends that the check does not choose. A server knows SGLang's choice too."""
    if not launch.on_gpu:
        return None
    for name in filter(None, phases(plan) if any(phases(plan)) else phases(launch)):
        takes_pages = name in BACKENDS and BACKENDS[name].paged_trees
        if name in _PAGED or (launch.page_size or 1) > 1 and not takes_pages:
            return name
    return None


def _window(plan: Plan, launch: Launch) -> int | None:
    return with_draft_window(plan, launch, Findings()).draft_window
