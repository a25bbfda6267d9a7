"""The shapes of draft among which stock EAGLE3 gets its best."""

import re
from typing import Final, Literal

from sgl_eagle3.check import Launch, Tree
from sgl_eagle3.servers.flags import tree_flags

Shape = Tree | Literal["adaptive"]
ADAPTIVE: Final = "adaptive"  # SGLang's own choice of steps, by batch size and acceptance

# Short chains win wherever verifying a token costs time: on a CPU, and under load.
_CHAINS = (Tree(3, 1, 4), Tree(2, 1, 3), Tree(1, 1, 2))


def stock_shapes(launch: Launch, *ours: Tree | None) -> list[Shape]:
    """Empty if the launch flags fix the shape."""
    given = (
        launch.speculative_num_steps,
        launch.speculative_eagle_topk,
        launch.speculative_num_draft_tokens,
    )
    if launch.speculative_adaptive or any(count is not None for count in given):
        return []
    shapes: list[Shape] = [*_CHAINS, *filter(None, ours), ADAPTIVE]
    return list(dict.fromkeys(shapes))


def shape_flags(shape: Shape) -> list[str]:
    return tree_flags(shape) if isinstance(shape, Tree) else ["--speculative-adaptive"]


def parse_shape(text: str) -> Shape:
    """The inverse of `str`. Refuses a tree that SGLang would change, since its name would lie."""
    if text == ADAPTIVE:
        return ADAPTIVE
    if not re.fullmatch(r"[1-9]\d{0,3}(/[1-9]\d{0,3}){2}", text):
        raise ValueError(f"expected STEPS/TOPK/TOKENS, as in 2/1/3, or {ADAPTIVE}; found {text!r}")
    tree = Tree(*map(int, text.split("/")))
    if tree != (nearest := feasible(tree.steps, tree.topk, tree.draft_tokens)):
        raise ValueError(f"the draft tokens of {tree} do not fit its steps and topk; try {nearest}")
    return tree


def feasible(steps: int, topk: int, tokens: int) -> Tree:
    most = 1 + topk + (steps - 1) * topk**2
    return Tree(steps, topk, min(max(tokens, steps + 1), most))
