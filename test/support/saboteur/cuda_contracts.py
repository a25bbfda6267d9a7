"""What SGLang's CUDA kernels demand of their arguments, demanded of the CPU's operators too.

The C++ kernels in tree.cuh and sampling.cuh check types, shapes and strides. The Triton kernels
check nothing, but take each tensor for dense, so other strides would give wrong results.

TEST_GREEDY_VERIFY=1  the device has no kernel that verifies sampled drafts, as an XPU has none
"""

import functools
import inspect
import os

import torch
from sglang.srt.speculative import eagle_utils

from sgl_eagle3_srt.compat import versions
from sgl_eagle3_srt.cpu import cache_ops, sampling_ops, tree_ops
from sgl_eagle3_srt.cpu.attention import CpuAttentionBackend

I32, I64, F32, INTEGER = (
    (torch.int32,),
    (torch.int64,),
    (torch.float32,),
    (torch.int32, torch.int64),
)
_LINKS = ("index", "next_token", "next_sibling")


class Refused(TypeError):
    pass


class Arguments(dict):
    def expect(self, names, dtypes, *shape, dense=True):
        """None in `shape` stands for any size; no `shape` for any shape."""
        for name in names.split():
            tensor = self[name]
            sizes = zip(shape, tensor.shape, strict=False)
            fits = tensor.ndim == len(shape) and all(want in (None, got) for want, got in sizes)
            require(tensor.dtype in dtypes, f"{name} is {tensor.dtype}, not {dtypes[0]}")
            require(fits or not shape, f"{name} has shape {tuple(tensor.shape)}, not {shape}")
            require(tensor.is_contiguous() or not dense, f"{name} has strides {tensor.stride()}")


def require(holds, otherwise):
    if not holds:
        raise Refused(f"on CUDA this would fail: {otherwise}")


def build_tree(given):
    requests, nodes = len(given["seq_lens"]), given["num_verify_tokens"]
    topk, depth, mask = given["topk"], given["spec_steps"], given["tree_mask"]
    require(topk > 0 and depth > 0 and 0 < nodes <= 1024, f"a tree of {depth}/{topk}/{nodes}")
    given.expect("parent_list", I64, requests, None if depth == 1 else topk * (depth - 1) + 1)
    given.expect("top_scores_index", I64, requests, nodes - 1)
    given.expect("seq_lens", I64, requests)
    given.expect("positions", I64, requests * nodes)
    given.expect(" ".join(f"retrieve_{link}" for link in _LINKS), I64, requests, nodes)
    given.expect("tree_mask", (mask.dtype,), None)
    require(mask.nbytes >= requests * nodes * nodes, "tree_mask is too short")


def _walk(given, spelling, dtypes=I64, dense=True):
    requests, nodes = given["candidates"].shape
    given.expect(f"candidates {spelling}_index", dtypes, requests, nodes, dense=dense)
    given.expect("predicts", I32, requests * nodes)
    given.expect("accept_index", I32, requests, None)
    given.expect("accept_token_num", I32, requests)
    return requests, nodes


def verify_greedy(given):
    shape = _walk(given, "retrieve")
    given.expect("retrieve_next_token retrieve_next_sibling target_predict", I64, *shape)


def sample_tree(given):
    requests, nodes = _walk(given, "retrive")
    given.expect("retrive_next_token retrive_next_sibling", I64, requests, nodes)
    given.expect("uniform_samples", F32, requests, nodes)
    given.expect("uniform_samples_for_final_sampling", F32, requests)
    given.expect("target_probs draft_probs", F32, requests, nodes, given["target_probs"].shape[-1])
    for name in ("threshold_single", "threshold_acc"):
        require(0 <= given.get(name, 1) <= 1, f"{name} is outside 0 to 1")


def sample_chain(given):
    """This kernel is given most strides. It addresses accept_index by those of retrive_index."""
    requests, nodes = _walk(given, "retrive", INTEGER, dense=False)
    given.expect("accept_index", I32, requests, nodes)
    given.expect("uniform_samples_for_final_sampling", F32, requests)
    vocabulary = given["target_probs"].shape[-1]
    given.expect("target_probs draft_probs", F32, requests, None, vocabulary, dense=False)


def row_argmax(given):
    given.expect("scores", F32, None, None, dense=False)
    require(given["scores"].stride(1) == 1, f"scores has strides {given['scores'].stride()}")


def murmur_hash32(given):
    given.expect("seed positions", (*INTEGER, torch.uint64), len(given["seed"]))
    given.expect("col_indices", INTEGER, None)


def _renormalize(limits, dtypes, given):
    given.expect("probs", F32, None, None)
    given.expect(limits, dtypes, len(given["probs"]))


def _dense_integers(given):
    tensors = (name for name, value in given.items() if isinstance(value, torch.Tensor))
    given.expect(" ".join(tensors), INTEGER)


_SLOTS = "assign_slots last_slots extend_slots draft_slots front_slots accepted_slots bonus_tokens"
CONTRACTS = {
    (tree_ops, "build_tree"): build_tree,
    (tree_ops, "verify_greedy"): verify_greedy,
    (sampling_ops, "sample_tree"): sample_tree,
    (sampling_ops, "sample_chain"): sample_chain,
    (sampling_ops, "row_argmax"): row_argmax,
    (sampling_ops, "murmur_hash32"): murmur_hash32,
    (sampling_ops, "keep_top_k"): functools.partial(_renormalize, "top_ks", INTEGER),
    (sampling_ops, "keep_top_p"): functools.partial(_renormalize, "top_ps", F32),
    **{(cache_ops, name): _dense_integers for name in _SLOTS.split()},
}


def checked(module, name):
    operator, contract = getattr(module, name), CONTRACTS[module, name]
    parameters = list(inspect.signature(operator).parameters)

    @functools.wraps(operator)
    def check_then_run(*args, **kwargs):
        contract(Arguments(zip(parameters, args, strict=False), **kwargs))
        return operator(*args, **kwargs)

    return check_then_run


def within_page_tables(plan):
    """On 0.5.23 a GPU's backend sizes them by the context that it was built for."""

    def check_then_plan(backend, batch, *args, **kwargs):
        if batch.forward_mode.is_target_verify() and batch.batch_size:
            end = int(batch.seq_lens.max()) + batch.spec_info.draft_token_num
            require(end <= backend.max_context_len, f"slot {end} lies past the page table")
        return plan(backend, batch, *args, **kwargs)

    return check_then_plan


def enforce():
    """On import of the test plugin, which SGLang loads before it runs any plugin's hooks."""
    for module, name in CONTRACTS:
        setattr(module, name, checked(module, name))
    for name in ("init_forward_metadata", "init_forward_metadata_out_graph"):
        if versions.HAS_SHORT_ROWS:
            plan = getattr(CpuAttentionBackend, name)
            setattr(CpuAttentionBackend, name, within_page_tables(plan))
    if os.environ.get("TEST_GREEDY_VERIFY"):
        eagle_utils._is_xpu = True
