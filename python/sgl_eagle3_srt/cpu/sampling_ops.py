"""Sampling: verification with the arithmetic of SGLang's CUDA kernels, and two shortcuts."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.compat.hooks import Around, Replace, Supply, patched
from sgl_eagle3_srt.cpu.kernels.library import library
from sgl_eagle3_srt.cpu.kernels.rowwise import Filters, sample
from sgl_eagle3_srt.cpu.tree_ops import Choice, Tree, walk

_WALK_ARGUMENTS = (
    *("predicts", "accept_index", "accept_token_num", "candidates"),
    *("retrive_index", "retrive_next_token", "retrive_next_sibling"),  # SGLang's spelling
)

_torch_argmax = torch.argmax


def _walk(choose: Choice, arguments: dict[str, Any]) -> None:
    walk(choose, *(arguments[name] for name in _WALK_ARGUMENTS))


def _draw(weights: NDArray[np.float32], coin: float) -> int:
    """The first token at which the running sum passes the coin's share of the total."""
    running = weights.cumsum(dtype=np.float64)
    return min(int(running.searchsorted(coin * running[-1], side="right")), len(weights) - 1)


@Supply("srt.speculative.eagle_utils.tree_speculative_sampling_target_only")
def sample_tree(
    *,
    uniform_samples: Tensor,  # [requests, nodes]: one coin for the children of each node
    uniform_samples_for_final_sampling: Tensor,  # [requests]
    target_probs: Tensor,  # [requests, nodes, vocabulary]
    threshold_single: float = 1.0,
    threshold_acc: float = 1.0,
    **arguments: Any,
) -> None:
    """Accepts each child with the target's own probability; else draws from the other tokens."""
    coins, last_coins = uniform_samples.numpy(), uniform_samples_for_final_sampling.tolist()
    threshold = np.float32(max(threshold_acc, 1e-9))

    def choose(tree: Tree, node: int, may_grow: bool) -> tuple[int | None, int]:
        probs = target_probs.numpy()[tree.request, node]
        mass, rejected = np.float32(0), []
        for child in tree.children(node) if may_grow else ():
            token = tree.tokens[child]
            mass += probs[token]
            lucky = coins[tree.request, node] < mass / threshold
            if probs[token] > 0 and (lucky or probs[token] >= threshold_single):
                return child, token
            rejected.append(token)
        rest = probs.copy()
        rest[rejected] = 0
        return None, _draw(rest if rest.any() else probs, last_coins[tree.request])

    _walk(choose, arguments)


@Supply("srt.speculative.eagle_utils.chain_speculative_sampling_triton")
def sample_chain(
    *,
    uniform_samples: Tensor,
    uniform_samples_for_final_sampling: Tensor,
    target_probs: Tensor,
    draft_probs: Tensor,  # [requests, steps, vocabulary]: what the drafts were drawn from
    **arguments: Any,
) -> None:
    """Classic rejection sampling: accept with target / draft, else draw from their difference."""
    coins, last_coins = uniform_samples.numpy(), uniform_samples_for_final_sampling.tolist()

    def choose(tree: Tree, node: int, may_grow: bool) -> tuple[int | None, int]:
        rest = probs = target_probs.numpy()[tree.request, node]
        for child in tree.children(node) if may_grow else ():
            token, proposal = tree.tokens[child], draft_probs.numpy()[tree.request, node]
            if proposal[token] > 0 and coins[tree.request, node] * proposal[token] < probs[token]:
                return child, token
            rest = np.maximum(probs - np.nan_to_num(proposal), 0)
        return None, _draw(rest if rest.any() else probs, last_coins[tree.request])

    _walk(choose, arguments)


@Replace("kernels.ops.speculative.row_argmax.row_argmax", when=versions.HAS_ROW_ARGMAX)
def row_argmax(scores: Tensor) -> Tensor:
    return scores.argmax(-1)


def _keep_from(probs: Tensor, ranked: Tensor, last_rank: Tensor) -> Tensor:
    """Ties with the last kept token stay too, as they do on CUDA."""
    floor = ranked.gather(1, last_rank.clamp(0, probs.shape[1] - 1).long().view(-1, 1))
    kept = probs * (probs >= floor)
    return kept / kept.sum(1, keepdim=True)


def _ranked(probs: Tensor) -> Tensor:
    """NumPy's sort uses vector instructions, and torch's does not."""
    return torch.from_numpy(np.sort(probs.numpy())).flip(1)


@Supply("srt.speculative.eagle_utils.top_k_renorm_prob")
def keep_top_k(probs: Tensor, top_ks: Tensor) -> Tensor:
    return _keep_from(probs, _ranked(probs), top_ks - 1)


@Supply("srt.speculative.eagle_utils.top_p_renorm_prob")
def keep_top_p(probs: Tensor, top_ps: Tensor) -> Tensor:
    ranked = _ranked(probs)
    return _keep_from(probs, ranked, (ranked.cumsum(1) < top_ps.view(-1, 1)).sum(1))


@Replace("kernels.ops.sampling.murmur_hash.murmur_hash32", "seed positions col_indices")
def murmur_hash32(seed: Tensor, positions: Tensor, col_indices: Tensor) -> Tensor:
    """MurmurHash3 of (seed, position, column), the coins of seeded requests: [seeds, columns]."""

    def word(values: NDArray[Any]) -> NDArray[np.uint32]:
        return values.astype(np.uint32)

    def rotate(x: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
        return word(x << bits | x >> 32 - bits)

    seeds = seed.numpy().astype(np.uint64)[:, None]
    state = np.zeros((len(seed), len(col_indices)), np.uint32)
    for block in (seeds, seeds >> 32, positions.numpy()[:, None], col_indices.numpy()):
        state ^= rotate(word(block) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotate(state, 13) * 5 + 0xE6546B64
    state ^= 16  # bytes hashed
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = word((state ^ state >> shift) * factor)
    return torch.from_numpy(state)


def _argmax(values: Tensor, dim: int | None = None, **options: Any) -> Tensor:
    if options or dim != -1 or values.ndim != 2 or values.dtype != torch.float32:
        return _torch_argmax(values, dim, **options)
    return torch.from_numpy(values.detach().numpy().argmax(-1))


@Around("srt.layers.sampler.Sampler.forward")
@Around("srt.speculative.eagle_utils.eagle_sample")
def with_vector_argmax(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """NumPy's argmax uses vector instructions, and torch's does not."""
    with patched(torch, "argmax", _argmax):
        return original(*args, **kwargs)


@Around(
    "srt.layers.sampler.top_k_top_p_min_p_sampling_from_probs_torch",
    "probs top_ks top_ps min_ps return_filtered_probs",
)
def sample_without_sorting(
    original: Callable[..., Any],
    probs: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    need_min_p: bool,
    seeds: Tensor | None,
    *more: Any,
    **options: Any,
) -> Any:
    wants_more = seeds is not None or options.get("return_filtered_probs")
    if wants_more or library() is None or probs.dtype != torch.float32:
        return original(probs, top_ks, top_ps, min_ps, need_min_p, seeds, *more, **options)
    filters = Filters(top_ks.int().contiguous(), top_ps.contiguous(), min_ps.contiguous())
    return sample(probs, torch.arange(len(probs)), filters).int()
