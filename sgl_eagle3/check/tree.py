"""Rules on the shape of a draft, a tree or a chain, and on how it is verified."""

from dataclasses import replace
from typing import Any

from sgl_eagle3.check.backend_table import BACKENDS, Device, devices_of
from sgl_eagle3.check.backends import phases
from sgl_eagle3.check.draft_attention import with_draft_window
from sgl_eagle3.checkpoint import Plan, Tree
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.errors import sanitized
from sgl_eagle3.findings import Findings
from sgl_eagle3.launch.settings import Launch

CHAIN = Tree(3, 1, 4)
LLAMA_TREE = Tree(5, 4, 8)
NO_DRAFTS = Tree(0, 1, 1)

# SGLang gives these pages of many tokens, on which it lets them verify no tree.
_PAGED = ("cutedsl_mla", "flashmla", "hpc_ops", "intel_xpu", "trtllm_mha", "trtllm_mla")


def choose_tree(
    recommended: Tree | None, target: TargetSpec, launch: Launch, found: Findings
) -> Tree | None:
    """None under --speculative-adaptive, where SGLang varies the depth itself."""
    if launch.has_adaptive_steps:
        return None
    tree = _complete_tree(recommended, target, launch, found)
    obstacle = _only_chains(target, launch)
    return as_chain(tree, obstacle, found) if obstacle and tree.topk > 1 else tree


def as_chain(tree: Tree, obstacle: str, found: Findings) -> Tree:
    chain = Tree.chain(tree.steps)
    found.repaired(
        "tree",
        f"drafting a chain, {chain}, instead of the tree {tree}",
        f"SGLang refuses trees with {obstacle}",
        remedy="launch with --speculative-eagle-topk 1",
    )
    return chain


def tree_arguments(tree: Tree) -> dict[str, Any]:
    return {
        "speculative_num_steps": tree.steps,
        "speculative_eagle_topk": tree.topk,
        "speculative_num_draft_tokens": tree.draft_tokens,
        "speculative_adaptive": False,
    }


def _complete_tree(
    recommended: Tree | None, target: TargetSpec, launch: Launch, found: Findings
) -> Tree:
    default = recommended or (LLAMA_TREE if target.architecture == "LlamaForCausalLM" else CHAIN)
    steps, topk, tokens = given = (
        launch.speculative_num_steps,
        launch.speculative_eagle_topk,
        launch.speculative_num_draft_tokens,
    )
    obstacle = _obstacle_to_trees(target, launch)
    if topk is None:
        topk = 1 if obstacle else default.topk
    if steps is None:
        steps = tokens - 1 if tokens and topk == 1 else default.steps
    most = 1 + topk + (steps - 1) * topk**2  # the root, and every candidate that gets scored
    if tokens is None:
        tokens = default.draft_tokens if default.topk > 1 else 2 * (steps + 1)
    tree = Tree(steps, topk, steps + 1 if topk == 1 else min(tokens, most))
    if topk > 1 and (steps == 0 or tokens == 1):
        found.repaired(
            "tree",
            f"drafting nothing, with steps/topk/tokens {NO_DRAFTS}",
            "a tree needs at least 1 step and 2 draft tokens",
            remedy="raise --speculative-num-steps or --speculative-num-draft-tokens",
        )
        return NO_DRAFTS
    if None in given and any(count is not None for count in given):
        found.repaired(
            "tree",
            f"drafting with steps/topk/tokens {tree}; SGLang alone needs all three or none",
            remedy="give --speculative-num-steps, --speculative-eagle-topk and "
            "--speculative-num-draft-tokens together",
        )
    elif given[1] is None and topk < default.topk and not recommended:
        found.repaired(
            "tree",
            f"drafting a chain, {tree}, instead of SGLang's default tree, {default}",
            f"{obstacle} rules out trees",
            remedy="none needed",
        )
    elif None not in given and topk > 1 and tokens > most:
        found.repaired(
            "tree",
            f"verifying {most} draft tokens, not {tokens}",
            f"{steps} steps with topk {topk} yield no more",
            remedy=f"launch with --speculative-num-draft-tokens {most}",
        )
    return tree


def has_reduced_vocabulary(plan: Plan) -> bool:
    return plan.token_map != "none" and plan.draft_vocab_size < plan.vocab_size


def check_verification(plan: Plan, launch: Launch, found: Findings) -> None:
    if launch.rejection_sampling and has_reduced_vocabulary(plan) and launch.before_sglang_1:
        found.warning(
            "rejection-sampling",
            "SGLang 0.5.23 refuses rejection sampling with a reduced draft vocabulary",
            f"this head drafts {plan.draft_vocab_size} of {plan.vocab_size} tokens",
            remedy=f"drop {_rejection_flag(launch)}, or use SGLang 1.0.1",
        )
    if launch.speculative_token_map:
        found.warning(
            "token-map",
            "--speculative-token-map has no effect on an EAGLE3 head, which brings its own",
            remedy="drop the flag",
        )


def _obstacle_to_trees(target: TargetSpec, launch: Launch) -> str | None:
    """A default must not overrule what the user did ask for, nor risk a change of output."""
    paged, on_cpu = (launch.page_size or 1) > 1, launch.device == "cpu"
    if on_cpu and paged:
        return f"page size {launch.page_size} on a CPU"
    if not on_cpu and target.has_sinks and not launch.corrects_tree_window:
        return "GPT-OSS's sliding window"
    if reason := _only_chains(target, launch):
        return reason
    if not target.family.verifies_trees:
        return "this target's attention"  # SGLang may choose a backend that verifies only chains
    asked = [
        launch.attention_backend,
        launch.prefill_attention_backend,
        launch.decode_attention_backend,
    ]
    # There SGLang gives fa4 pages of 128 tokens, unless the flags ask for a tree.
    paged |= "fa4" in asked and Device("cuda", 10) in devices_of(launch)
    for name in (*asked, launch.speculative_draft_attention_backend):
        backend = BACKENDS.get(name or "")
        if backend and backend.drafts and not (backend.paged_trees if paged else backend.trees):
            return f"{name} attention"
    return None


def _rejection_flag(launch: Launch) -> str:
    if launch.speculative_use_block_verification:
        return "--speculative-use-block-verification"
    return "--speculative-use-rejection-sampling"


def _only_chains(target: TargetSpec, launch: Launch) -> str | None:
    verifier = (
        launch.linear_attn_verify_backend
        or launch.linear_attn_decode_backend
        or launch.linear_attn_backend
    )
    obstacles = {
        _rejection_flag(launch): launch.rejection_sampling,
        "--enable-linear-replayssm-spec": launch.enable_linear_replayssm_spec,
        "--enable-unified-memory": launch.enable_unified_memory,
        "--enable-hisparse": launch.enable_hisparse,
        "--dcp-size on sparse attention": launch.dcp_size > 1 and target.family.is_sparse,
        "flashinfer on this target's linear attention": (
            target.family.has_kda and verifier == "flashinfer"
        ),
    }
    return next((name for name, is_given in obstacles.items() if is_given), None)


def with_chain_if_better(plan: Plan, launch: Launch, is_governed: bool, found: Findings) -> Plan:
    """Where the backend needs a chain, or does better with one. The backends stay as they are."""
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
