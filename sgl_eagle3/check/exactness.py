"""What cannot be drafted exactly is drafted less, or not at all.

These rules need no Plan. A server runs them once SGLang has chosen its backends.
"""

from dataclasses import replace
from typing import Any

from sgl_eagle3.check.backend_table import CPU_ATTENTION, PORTABLE
from sgl_eagle3.check.backends import Backends, phases, repair_cpu_flags
from sgl_eagle3.check.tree import CHAIN, NO_DRAFTS, has_reduced_vocabulary, tree_arguments
from sgl_eagle3.checkpoint import Plan, Tree
from sgl_eagle3.findings import Findings
from sgl_eagle3.launch.settings import RUST_SERVER, SIMULATED_ACCEPTS, TREE_WINDOW, Launch

_CORRECTED = f"with {TREE_WINDOW}=1 and --attention-backend {PORTABLE}"


def exact_arguments(
    plan: Plan | None, launch: Launch, has_window: bool, found: Findings
) -> dict[str, Any]:
    """The server arguments to change. `has_window` is the target's."""
    tree = asked = plan.tree if plan else _given_tree(launch)
    if has_window:
        tree = with_exact_window(tree, Backends(), launch, found)
    changes = tree_arguments(tree) if tree and tree != asked else {}
    if _samples_by_rejection(plan, tree, launch, found):
        changes["speculative_use_rejection_sampling"] = True
    if launch.deterministic and launch.enable_mixed_chunk and launch.before_sglang_1:
        changes["enable_mixed_chunk"] = False
        found.repaired(
            "mixed-chunk",
            "turning --enable-mixed-chunk off under deterministic inference, as SGLang 1.0.1 does",
            "with it, what a seed gives would depend on other traffic",
            remedy="none needed",
        )
    if launch.grammar_backend == "outlines":
        found.repaired(
            "grammar",
            "requests with a grammar are decoded without drafts",
            "outlines cannot take back the tokens of a rejected draft",
            remedy="to draft for them too, launch with --grammar-backend xgrammar",
        )
    _check_corrections(launch, found)
    _warn_of_choices(launch, found)
    return changes


def with_exact_window(
    tree: Tree | None, backends: Backends, launch: Launch, found: Findings
) -> Tree | None:
    """For a target with a sliding window or sinks: a chain, unless each backend is known right.

    No drafts at all, where a kernel reads even a chain's mask wrongly.
    """
    used = _unproven(backends, launch)
    if used and tree and tree.topk > 1:
        chain = Tree.chain(tree.steps)
        found.repaired(
            "tree",
            f"drafting a chain, {chain}, instead of the tree {tree}",
            "with this target's sliding window or sinks, a tree could change the output",
            remedy="ask for --speculative-eagle-topk 1, which keeps SGLang's usual backend; "
            f"or, to keep the tree, launch {_CORRECTED}",
        )
        tree = chain
    # They step through the mask by the window's length, and not by the sequence's.
    misreads = "flashinfer" in used or launch.deterministic and used & {PORTABLE, None}
    if tree == NO_DRAFTS or not (misreads and launch.before_sglang_1):
        return tree
    found.repaired(
        "tree-window",
        f"drafting nothing, with steps/topk/tokens {NO_DRAFTS}",
        "in a sliding window, SGLang 0.5.23 can let a draft token see later ones on this backend",
        remedy=f"to draft, use SGLang 1.0.1, or launch {_CORRECTED}",
    )
    return NO_DRAFTS


def _unproven(backends: Backends, launch: Launch) -> set[str | None]:
    """The target's backends, but for those that verify any draft rightly. None is one unknown.

    Uncorrected, triton places a node's window by its slot. By their source, fa3 and fa4 verify a
    tree in two passes, and give the sinks to both.
    """
    if launch.device == "cpu":
        on_cpu = replace(launch, **repair_cpu_flags(launch, drafts=True, found=Findings()))
        used: set[str | None] = {name or CPU_ATTENTION for name in phases(on_cpu)}
    else:
        used = set(phases(backends if any(phases(backends)) else launch))
    return used - ({CPU_ATTENTION, PORTABLE} if launch.corrects_tree_window else {CPU_ATTENTION})


def _given_tree(launch: Launch) -> Tree | None:
    """None where SGLang chooses, which is a chain for every target with a window."""
    steps, topk = launch.speculative_num_steps, launch.speculative_eagle_topk
    if topk is None or launch.has_adaptive_steps:
        return None
    steps = CHAIN.steps if steps is None else steps
    return Tree(steps, topk, launch.speculative_num_draft_tokens or steps + 1)


def _samples_by_rejection(
    plan: Plan | None, tree: Tree | None, launch: Launch, found: Findings
) -> bool:
    """Whether to turn it on. On some devices, SGLang's other verification ignores temperature."""
    if launch.on_rocm and not launch.rejection_sampling:
        hardware = "ROCm"
    elif launch.device == "xpu":
        hardware = "Intel XPUs"
    elif launch.attention_backend == "intel_amx":
        hardware = "its own CPU engine"
    else:
        return False
    cause = f"on {hardware}, SGLang would verify drafts greedily, whatever the temperature"
    is_chain = tree is None or tree.topk == 1 and tree != NO_DRAFTS
    if launch.on_rocm and plan and is_chain and _may_reject(plan, launch):
        headline = "turning --speculative-use-rejection-sampling on"
        found.repaired("greedy-verify", headline, cause, remedy="none needed")
        return True
    headline = "sampled requests are decoded without drafts"
    found.repaired("greedy-verify", headline, cause, remedy="none needed")
    return False


def _may_reject(plan: Plan, launch: Launch) -> bool:
    """Whether SGLang admits rejection sampling, and it costs nothing that the flags ask for."""
    is_refused = launch.before_sglang_1 and (
        has_reduced_vocabulary(plan) or launch.enable_watermark
    )
    is_steered = plan.blank or "on" in (launch.eagle3_lookup, launch.eagle3_governor)
    return not (is_refused or is_steered or launch.deterministic or launch.relaxed_thresholds)


def _check_corrections(launch: Launch, found: Findings) -> None:
    if launch.missing_tiers:
        found.error(
            "not-exact",
            "on this SGLang, drafts could change the replies",
            f"it has no place for the tiers {', '.join(launch.missing_tiers)}",
            remedy="install a tested SGLang, or a newer sgl-eagle3; SGL_EAGLE3=0 drafts regardless",
        )
    if feature := launch.feature_left_to_sglang:
        found.error(
            "not-exact",
            f"with {feature}, drafts could change the replies",
            "the corrections of replies need our worker, which cannot run there",
            remedy="serve without speculation; SGL_EAGLE3=0 drafts regardless",
        )
    if launch.has_rust_server:
        found.error(
            "not-exact",
            "behind SGLang's Rust server, drafts could change streamed replies",
            "the corrections of streams are in the Python server",
            remedy=f"unset {RUST_SERVER}; SGL_EAGLE3=0 drafts regardless",
        )
    if launch.grpc_mode or launch.smg_grpc_mode:
        found.error(
            "not-exact",
            "behind the gRPC servicer, drafts could change streamed replies",
            "the corrections of streams are in the HTTP server, which it replaces",
            remedy="drop --grpc-mode or --smg-grpc-mode; SGL_EAGLE3=0 drafts regardless",
        )


def _warn_of_choices(launch: Launch, found: Findings) -> None:
    """Only what the user has asked for in so many words may change replies."""
    for flag in launch.relaxed_thresholds:
        headline = f"with {flag}, sampled replies do not have the target's distribution"
        found.warning("replies-differ", headline, remedy="drop that flag, or set it to 1")
    if launch.simulated_accept_length > 0:
        found.warning(
            "replies-differ",
            f"with {SIMULATED_ACCEPTS}, drafts are accepted whether or not they are right",
            "the replies are not the target's",
            remedy="unset that variable, which is for benchmarks",
        )
