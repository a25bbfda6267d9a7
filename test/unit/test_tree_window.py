"""The masks that we hand triton's kernel, against positions counted one by one."""

import random
from types import SimpleNamespace

import pytest
import torch

from sgl_eagle3.launch.settings import TREE_WINDOW, tree_window_switch
from sgl_eagle3_srt.cpu.kernels.graph import Graph
from sgl_eagle3_srt.workarounds.triton_window import windowed_masks

NODES = 9


def random_paths(seed):
    """For each node, the nodes from the root down to it."""
    choose, paths = random.Random(seed), [[0]]
    for node in range(1, NODES):
        paths.append([*choose.choice(paths[-3:]), node])
    return paths


def sglang_metadata(lengths, trees, listed):
    def starts(sizes):
        return torch.tensor([0, *sizes]).cumsum(0)

    cells = [
        column < 0 or column in path
        for length, paths in zip(lengths, trees, strict=True)
        for path in paths
        for column in range(-length, NODES)
    ]
    mask = torch.zeros(2000, dtype=torch.uint8)
    mask[: len(cells)] = torch.tensor(cells)
    return SimpleNamespace(
        max_extend_len=NODES,
        custom_mask=mask,
        mask_indptr=starts(NODES * (length + NODES) for length in lengths),
        kv_indptr=starts(lengths),
        window_kv_indptr=starts(min(length, listed) for length in lengths),
    )


def masks_of(metadata, listed, window):
    return windowed_masks(metadata, metadata.window_kv_indptr, listed, window)


def assert_windows_follow_depth(masks, starts, lengths, trees, listed, window):
    for start, length, paths in zip(starts.tolist(), lengths, trees, strict=False):
        keys = range(-min(length, listed), NODES)  # cached keys count back from the root
        expected = [
            key in [*range(-length, 0), *path][-window - 1 :] for path in paths for key in keys
        ]
        assert masks[start : start + len(expected)].tolist() == expected


@pytest.mark.parametrize(("listed", "window"), [(7, 7), (2, 2), (7, 3), (127, 127)])
def test_each_node_sees_the_window_that_ends_at_its_depth(listed, window):
    lengths, trees = [1, 6, 7, 8, 130], [random_paths(seed) for seed in range(5)]
    masks, starts = masks_of(sglang_metadata(lengths, trees, listed), listed, window)
    assert len(starts) == len(lengths) + 1
    assert_windows_follow_depth(masks, starts, lengths, trees, listed, window)


def test_a_graph_captured_on_one_batch_is_right_for_another():
    buffers = sglang_metadata([1, 1], [random_paths(0)] * 2, 7)
    graph = Graph()  # refuses any read by the host
    masks, starts = graph.record(lambda: masks_of(buffers, 7, 7))

    lengths, trees = [20, 4], [random_paths(1), random_paths(2)]
    for name, value in vars(sglang_metadata(lengths, trees, 7)).items():
        if torch.is_tensor(value):
            getattr(buffers, name).copy_(value)
    graph.replay()
    assert_windows_follow_depth(masks, starts, lengths, trees, 7, 7)


def test_padding_may_lie_past_the_end_of_the_mask():
    lengths, trees = [12, 1], [random_paths(3)] * 2
    metadata = sglang_metadata(lengths, trees, 7)
    metadata.custom_mask = metadata.custom_mask[: metadata.mask_indptr[1]]
    assert_windows_follow_depth(*masks_of(metadata, 7, 7), lengths[:1], trees, 7, 7)


@pytest.mark.parametrize(
    ("value", "on_cuda", "on_cpu"), [("", False, True), ("1", True, True), ("0", False, False)]
)
def test_cuda_opts_in_and_the_rest_opt_out(monkeypatch, value, on_cuda, on_cpu):
    monkeypatch.setenv(TREE_WINDOW, value)
    assert (tree_window_switch("cuda"), tree_window_switch("cpu")) == (on_cuda, on_cpu)
