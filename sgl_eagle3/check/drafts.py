"""Rules on the drafting itself: the shape of a round, and how it is verified."""

from typing import Any

from sgl_eagle3.check.backend_table import BACKENDS, Device, devices_of
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import Launch
from sgl_eagle3.checkpoint import Plan, Tree
from sgl_eagle3.checkpoint.target import TargetSpec

CHAIN = Tree(3, 1, 4)
LLAMA_TREE = Tree(5, 4, 8)
NO_DRAFTS = Tree(0, 1, 1)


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
