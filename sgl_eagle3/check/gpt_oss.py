"""Where SGLang verifies GPT-OSS's drafts wrongly.

A launch that the check has moved there drafts less, so that its output stays the target's. One that
SGLang or the user put there gets a warning.
"""

from dataclasses import replace

from sgl_eagle3.check.backend_table import FLASH_ATTENTION, PORTABLE
from sgl_eagle3.check.backends import DECODE, PREFILL, SHARED, Backends, phases
from sgl_eagle3.check.cpu_flags import repair_cpu_flags
from sgl_eagle3.check.drafts import NO_DRAFTS
from sgl_eagle3.check.findings import Findings
from sgl_eagle3.check.launch import TREE_WINDOW, Launch
from sgl_eagle3.checkpoint import Tree

_BY_SLOT = "triton places GPT-OSS's sliding window by a draft token's slot, not its depth"
_MISREAD = "triton's deterministic kernel misreads the draft's mask in GPT-OSS's sliding window"


def keep_output_exact(
    tree: Tree | None, backends: Backends, launch: Launch, found: Findings
) -> Tree | None:
    """The tree to serve in place of `tree`."""
    if launch.device == "cpu":
        launch = replace(launch, **repair_cpu_flags(launch, drafts=True, found=Findings()))
    if launch.device not in (None, "cuda"):
        split = launch.prefill_attention_backend, launch.decode_attention_backend
        backends = Backends(launch.attention_backend, *split)
    used = set(phases(backends))
    if PORTABLE in used and not launch.corrects_tree_window and tree != NO_DRAFTS:
        if _moved_to_triton(backends):
            tree = _draft_less(tree, launch, found)
        else:
            _warn_of_window(tree, launch, found)
    if tree and tree.topk > 1 and used.intersection(FLASH_ATTENTION):
        found.warning(
            "tree-sinks",
            "FlashAttention may count GPT-OSS's attention sinks twice when it verifies a tree",
            "that would change the output",
            remedy=f"launch with --speculative-eagle-topk 1, or --attention-backend {PORTABLE}",
        )
    return tree


def _moved_to_triton(backends: Backends) -> bool:
    deciding = {name if getattr(backends, name) else SHARED for name in (PREFILL, DECODE)}
    changed = deciding.intersection(backends.changed_backends)
    return any(getattr(backends, name) == PORTABLE for name in changed)


def _draft_less(tree: Tree | None, launch: Launch, found: Findings) -> Tree | None:
    if _misreads_masks(launch):
        found.repaired(
            "tree",
            f"drafting nothing, with steps/topk/tokens {NO_DRAFTS}",
            _MISREAD,
            remedy=f"to draft, correct it with {TREE_WINDOW}=1, or use SGLang 1.0.1",
        )
        return NO_DRAFTS
    if tree and tree.topk > 1:
        chain = Tree.chain(tree.steps)
        found.repaired(
            "tree",
            f"drafting a chain, {chain}, instead of the tree {tree}",
            _BY_SLOT,
            remedy="launch with --speculative-eagle-topk 1, which keeps SGLang's default backend; "
            f"or keep the tree, corrected, with {TREE_WINDOW}=1",
        )
        return chain
    return tree


def _warn_of_window(tree: Tree | None, launch: Launch, found: Findings) -> None:
    if _misreads_masks(launch):
        found.warning(
            "tree-window",
            _MISREAD,
            "once a request outgrows the window, the output can differ from the target's",
            remedy=f"drop --enable-deterministic-inference, or correct it with {TREE_WINDOW}=1",
        )
    elif tree and tree.topk > 1:
        found.warning(
            "tree-window",
            _BY_SLOT,
            "with a tree, the output can differ from the target's",
            remedy=f"launch with --speculative-eagle-topk 1, or correct it with {TREE_WINDOW}=1",
        )


def _misreads_masks(launch: Launch) -> bool:
    return launch.deterministic and launch.before_sglang_1
