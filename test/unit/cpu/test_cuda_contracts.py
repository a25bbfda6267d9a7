"""Each contract takes what SGLang passes, and refuses every argument that CUDA would not take."""

import pytest
import torch

from support.saboteur.cuda_contracts import CONTRACTS, Refused, checked

OPERATORS = {name: checked(module, name) for module, name in CONTRACTS}
REQUESTS, NODES, VOCABULARY = 2, 3, 4
# The Triton kernels for slots take either width of integer; these take any strides as well.
ANY_STRIDES = {"sample_chain": ("candidates", "retrive_index", "target_probs", "draft_probs")}
UNREAD = {"sample_chain": ("retrive_next_token", "retrive_next_sibling", "uniform_samples")}


def longs(*rows):
    return torch.tensor(rows)


def links(spelling):
    return {
        f"{spelling}_index": torch.arange(REQUESTS * NODES).view(-1, NODES),
        f"{spelling}_next_token": longs([1, 2, -1], [1, 2, -1]),
        f"{spelling}_next_sibling": torch.full((REQUESTS, NODES), -1),
    }


def walk(spelling):
    return links(spelling) | {
        "predicts": torch.zeros(REQUESTS * NODES, dtype=torch.int32),
        "accept_index": torch.zeros(REQUESTS, NODES, dtype=torch.int32),
        "accept_token_num": torch.zeros(REQUESTS, dtype=torch.int32),
        "candidates": longs([0, 1, 2], [0, 1, 2]),
    }


def sound_arguments(name):
    probs = torch.full((REQUESTS, NODES, VOCABULARY), 1 / VOCABULARY)
    sampled = walk("retrive") | {
        "uniform_samples": torch.zeros(REQUESTS, NODES),
        "uniform_samples_for_final_sampling": torch.zeros(REQUESTS),
        "target_probs": probs,
        "draft_probs": probs,
    }
    table = {"req_pool_indices": longs(0, 1), "req_to_token": torch.zeros(2, 8, dtype=torch.int32)}
    spans = table | {"start_offset": longs(0, 0), "end_offset": longs(2, 2), "batch_size": 2}
    slots = {"out_cache_loc": torch.arange(4)}
    return {
        "build_tree": links("retrieve")
        | {"parent_list": longs([-1, 0], [-1, 0]), "top_scores_index": longs([0, 1], [0, 1])}
        | {"seq_lens": longs(4, 5), "positions": torch.arange(REQUESTS * NODES)}
        | {"tree_mask": torch.ones(REQUESTS * NODES * NODES, dtype=torch.bool)}
        | {"topk": 1, "spec_steps": 2, "num_verify_tokens": NODES, "tree_mask_mode": 1},
        "verify_greedy": walk("retrieve") | {"target_predict": longs([1, 2, 3], [0, 0, 0])},
        "sample_tree": sampled,
        "sample_chain": sampled,
        "row_argmax": {"scores": probs[0]},
        "murmur_hash32": dict.fromkeys(("seed", "positions", "col_indices"), longs(1, 2)),
        "keep_top_k": {"probs": probs[0], "top_ks": longs(1, 2, 3)},
        "keep_top_p": {"probs": probs[0], "top_ps": torch.ones(NODES)},
        "assign_slots": spans | slots,
        "last_slots": {"req_to_token": table["req_to_token"]}
        | {"rows": longs(0, 1), "lengths": longs(1, 2)},
        "extend_slots": spans | {"draft_token_num": 2},
        "draft_slots": table | slots | {"seq_lens": longs(1, 2), "topk": 1, "num_cols": 2},
        "front_slots": slots | {"num_front": longs(1, 2), "front_out_cache_loc": torch.arange(4)},
        "accepted_slots": slots
        | {"accept_index": longs(0, -1), "accept_out_cache_loc": longs(0, 0), "size": 2},
        "bonus_tokens": {"accept_tokens": torch.arange(4), "accept_lens": longs(1, 2)}
        | {"bonus_tokens": longs(0, 0), "accept_stride": 2, "batch_size": 2},
    }[name]


def tensors(name):
    given = sound_arguments(name).items()
    return {key: v for key, v in given if torch.is_tensor(v) and key not in UNREAD.get(name, ())}


def assert_refused(name, key, value):
    with pytest.raises(Refused, match=key):
        OPERATORS[name](**sound_arguments(name) | {key: value})


@pytest.mark.parametrize("name", OPERATORS)
def test_sound_arguments_pass_and_each_wrong_type_or_stride_is_refused(name):
    OPERATORS[name](**sound_arguments(name))
    for key, tensor in tensors(name).items():
        if key != "tree_mask":  # which is only bytes to the kernel
            assert_refused(name, key, tensor.double())
        if key not in ANY_STRIDES.get(name, ()):
            assert_refused(name, key, torch.stack([tensor, tensor], -1)[..., 0])


@pytest.mark.parametrize("name", ["build_tree", "verify_greedy", "sample_tree"])
def test_the_tree_kernels_take_one_width_of_integer_and_one_shape(name):
    for key, tensor in tensors(name).items():
        if other := {torch.int32: torch.int64, torch.int64: torch.int32}.get(tensor.dtype):
            assert_refused(name, key, tensor.to(other))
        if key not in ("seq_lens", "candidates"):  # the others are measured against these
            assert_refused(name, key, tensor[:1])


def test_the_parents_fit_the_depth_and_the_thresholds_are_shares():
    assert_refused("build_tree", "parent_list", longs([-1, 0, 1], [-1, 0, 1]))
    assert_refused("sample_tree", "threshold_acc", 1.5)
