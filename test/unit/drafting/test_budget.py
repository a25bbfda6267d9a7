import pytest
import torch

from sgl_eagle3.drafting.budget import Packing, cut_paths, verify_lens_within


def test_a_request_that_quotes_gets_many_and_an_unsure_one_none():
    chances = torch.tensor([[0.1, 0.05, 0.01], [0.99, 0.98, 0.9], [0.6, 0.2, 0.1]])
    assert verify_lens_within(7, chances).tolist() == [1, 4, 2]


@pytest.mark.parametrize("seed", range(20))
def test_any_budget_is_spent_exactly_and_each_node_finds_its_row(seed):
    torch.manual_seed(seed)
    requests, nodes = torch.randint(2, 7, (2,)).tolist()
    chances = torch.randint(3, (requests, nodes - 1)).sort(descending=True).values / 2  # with ties
    tokens = int(torch.randint(requests, requests * nodes + 1, ()))
    lens, packed, unpacked = Packing.of(verify_lens_within(tokens, chances), nodes, tokens)
    assert packed.tolist() == [r * nodes + n for r in range(requests) for n in range(lens[r])]
    assert unpacked[packed].tolist() == [*range(tokens)]
    assert (packed[unpacked] // nodes).equal(torch.arange(requests).repeat_interleave(nodes))
    is_verified = torch.arange(1, nodes) < lens[:, None]
    assert chances[is_verified].sum() == chances.flatten().topk(tokens - requests).values.sum()


def test_a_path_ends_before_its_first_node_that_was_not_verified():
    paths = torch.tensor([[0, 1, 3, -1], [4, 6, 7, -1], [8, 9, 10, 11]], dtype=torch.int32)
    cut, counts = cut_paths(paths, torch.tensor([3, 1, 4]), nodes=4)
    assert cut.tolist() == [[0, 1, -1, -1], [4, -1, -1, -1], [8, 9, 10, 11]]
    assert (counts.tolist(), counts.dtype) == ([2, 1, 4], torch.int32)
