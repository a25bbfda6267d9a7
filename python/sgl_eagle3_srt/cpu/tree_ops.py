"""Builds draft trees and walks them greedily, under SGLang's argument names.

Node 0 is the root. `next_token` is a node's first child, `next_sibling` its next sibling.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from sgl_eagle3_srt.compat.hooks import Replace

_OPS = "kernels.ops.speculative"

_FULL_MASK, _NODES_ONLY_MASK = 0, 1  # SGLang's TreeMaskMode


@Replace(
    f"{_OPS}.spec_tree.build_tree_kernel_efficient_func",
    "parent_list top_scores_index tree_mask_mode",
)
def build_tree(
    parent_list: Tensor,  # [requests, 1 + topk x (steps - 1)]: the candidates that were expanded
    top_scores_index: Tensor,  # [requests, nodes - 1]: the candidates that were kept, ascending
    seq_lens: Tensor,
    tree_mask: Tensor,
    positions: Tensor,
    retrieve_index: Tensor,
    retrieve_next_token: Tensor,
    retrieve_next_sibling: Tensor,
    topk: int,
    spec_steps: int,
    num_verify_tokens: int,
    tree_mask_mode: int,
) -> None:
    if tree_mask_mode not in (_FULL_MASK, _NODES_ONLY_MASK):
        raise NotImplementedError(f"the CPU platform builds no tree mask of mode {tree_mask_mode}")
    nodes, masks, written = num_verify_tokens, tree_mask.numpy(), 0
    first_child, next_sibling = retrieve_next_token.numpy(), retrieve_next_sibling.numpy()
    retrieve_index.numpy().flat = np.arange(retrieve_index.numel())
    rows = zip(parent_list.tolist(), top_scores_index.tolist(), seq_lens.tolist(), strict=True)
    for request, (expanded, kept, length) in enumerate(rows):
        node_of = {candidate: node for node, candidate in enumerate(kept, 1)}
        sees = np.eye(nodes, dtype=bool)
        youngest: dict[int, int] = {}
        for candidate, node in node_of.items():
            parent = node_of.get(expanded[candidate // topk]) if candidate >= topk else 0
            if parent is None:  # it tied with its parent's score and took its place: unreachable
                continue
            sees[node] |= sees[parent]
            if parent in youngest:
                next_sibling[request, youngest[parent]] = node
            else:
                first_child[request, parent] = node
            youngest[parent] = node
        positions.numpy()[request * nodes : (request + 1) * nodes] = length + sees.sum(1) - 1
        width = nodes + (length if tree_mask_mode == _FULL_MASK else 0)
        masks[written : written + nodes * width].reshape(nodes, width)[:, -nodes:] = sees
        written += nodes * width


@dataclass(frozen=True)
class Tree:
    """One request's draft."""

    request: int
    tokens: list[int]
    first_child: list[int]
    next_sibling: list[int]

    def children(self, node: int) -> Iterator[int]:
        child = self.first_child[node]
        while child != -1:
            yield child
            child = self.next_sibling[child]


# Given a node, and whether the path may grow: the accepted child, or None, and the next token.
Choice = Callable[[Tree, int, bool], tuple[int | None, int]]


def walk(
    choose: Choice,
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    index: Tensor,
    next_token: Tensor,
    next_sibling: Tensor,
) -> None:
    """Follows `choose` from each root, and writes the path where SGLang's kernels do."""
    predicted, paths, counts = predicts.numpy(), accept_index.numpy(), accept_token_num.numpy()
    links = zip(candidates.tolist(), next_token.tolist(), next_sibling.tolist(), strict=True)
    for request, (fields, flat_index) in enumerate(zip(links, index.tolist(), strict=True)):
        tree, depth = Tree(request, *fields), 0
        node: int | None = 0
        while node is not None:
            at = paths[request, depth] = flat_index[node]
            counts[request] = depth
            depth += 1
            node, predicted[at] = choose(tree, node, depth < paths.shape[1])


@Replace(f"{_OPS}.spec_tree.verify_tree_greedy_func", "candidates target_predict")
def verify_greedy(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrieve_index: Tensor,
    retrieve_next_token: Tensor,
    retrieve_next_sibling: Tensor,
    target_predict: Tensor,
    topk: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    wanted = target_predict.tolist()

    def choose(tree: Tree, node: int, may_grow: bool) -> tuple[int | None, int]:
        token = wanted[tree.request][node]
        matches = (child for child in tree.children(node) if tree.tokens[child] == token)
        return next(matches, None) if may_grow else None, token

    results = (predicts, accept_index, accept_token_num)
    walk(choose, *results, candidates, retrieve_index, retrieve_next_token, retrieve_next_sibling)
    return results
