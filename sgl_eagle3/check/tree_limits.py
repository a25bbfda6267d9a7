"""Rules on trees that a target's kind of attention cannot verify, or verifies wrongly."""

from sgl_eagle3.check.backend_table import PORTABLE
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import TREE_WINDOW, Launch
from sgl_eagle3.checkpoint import Tree
from sgl_eagle3.checkpoint.target import TargetSpec


def within_limits(
    tree: Tree | None, target: TargetSpec, launch: Launch, found: Findings
) -> Tree | None:
    """The tree to serve in place of `tree`."""
    if tree is None or tree.topk == 1:
        return tree
    if reason := _only_chains(target, launch):
        chain = Tree.chain(tree.steps)
        found.repaired(
            "tree",
            f"drafting a chain, {chain}, instead of the tree {tree}",
            f"SGLang refuses trees with {reason}",
            remedy="launch with --speculative-eagle-topk 1",
        )
        return chain
    if target.family.windowed and _verifies_on_triton(target, launch):
        found.warning(
            "tree-window",
            "triton places a sliding window by a draft token's slot, not its depth",
            "with a tree, the output can differ from the target's",
            remedy=f"launch with --speculative-eagle-topk 1, or correct it with {TREE_WINDOW}=1",
        )
    return tree


def _only_chains(target: TargetSpec, launch: Launch) -> str | None:
    if launch.enable_linear_replayssm_spec:
        return "--enable-linear-replayssm-spec"
    verifier = (
        launch.linear_attn_verify_backend
        or launch.linear_attn_decode_backend
        or launch.linear_attn_backend
    )
    if target.family.has_kda and verifier == "flashinfer":
        return "flashinfer on this target's linear attention"
    return None


def _verifies_on_triton(target: TargetSpec, launch: Launch) -> bool:
    if launch.corrects_tree_window:
        return False
    asked = launch.prefill_attention_backend or launch.attention_backend
    is_default = launch.device in (None, "cuda") and not target.family.has_usual_backends
    return asked == PORTABLE if asked else is_default
