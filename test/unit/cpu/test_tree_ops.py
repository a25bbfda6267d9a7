import itertools

import pytest
import torch
from scipy.stats import chisquare

from sgl_eagle3_srt.cpu import cache_ops, sampling_ops, tree_ops

# Top-2 drafts. Candidates 0 and 1 hang from the root, 2-3 from 0, 4-5 from 1, 6-7 from 2, and
# 8-9 from 4. Kept, as nodes 1 to 6:      0 -> 1 -> 3 -> 6
#                                           |    `-> 4
#                                           `-> 2 -> 5
EXPANDED, KEPT = [-1, 0, 1, 2, 4], [0, 1, 2, 3, 4, 7]
PATHS = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 1, 4], [0, 2, 5], [0, 1, 3, 6]]
NODES = len(PATHS)


def build(lengths, mode=1):
    requests = len(lengths)
    mask = torch.ones(NODES * (NODES * requests + sum(lengths) * (mode == 0)), dtype=torch.bool)
    positions = torch.empty(requests * NODES, dtype=torch.long)
    links = torch.full((3, requests, NODES), -1)
    draft = (torch.tensor([EXPANDED] * requests), torch.tensor([KEPT] * requests))
    tree_ops.build_tree(*draft, torch.tensor(lengths), mask, positions, *links, 2, 3, NODES, mode)
    return mask, positions, links


def results(requests, nodes=NODES, depth=4):
    return {
        "predicts": torch.zeros(requests * nodes, dtype=torch.int32),
        "accept_index": torch.full((requests, depth), -1, dtype=torch.int32),
        "accept_token_num": torch.zeros(requests, dtype=torch.int32),
    }


def test_a_tree_has_its_paths_positions_and_links():
    mask, positions, (index, first_child, sibling) = build([10, 3])
    assert [row.nonzero()[:, 0].tolist() for row in mask.view(-1, NODES)] == PATHS * 2
    assert positions.tolist() == [n + len(path) - 1 for n in (10, 3) for path in PATHS]
    assert index.flatten().tolist() == list(range(2 * NODES))
    assert first_child.tolist() == [[1, 3, 5, 6, -1, -1, -1]] * 2
    assert sibling.tolist() == [[-1, 2, -1, 4, -1, -1, -1]] * 2


def test_a_full_mask_puts_each_requests_prefix_before_its_nodes():
    nodes_only = build([5])[0].view(NODES, NODES)
    masks = build([5, 2], mode=0)[0].split([NODES * (NODES + 5), NODES * (NODES + 2)])
    for mask in masks:
        rows = mask.view(NODES, -1)
        assert rows[:, :-NODES].all() and torch.equal(rows[:, -NODES:], nodes_only)


def test_greedy_verification_takes_the_longest_agreeing_path_and_the_targets_next_token():
    tokens = torch.tensor([[9, 11, 12, 13, 14, 15, 16]] * 3)
    wanted = torch.tensor(
        [[11, 13, 0, 16, 0, 0, 7], [12, 0, 13, 0, 0, 0, 0], [5, 0, 0, 0, 0, 0, 0]]
    )
    predicts, paths, counts = tree_ops.verify_greedy(
        *results(3).values(), tokens, *build([1, 1, 1])[2], wanted
    )
    assert paths.tolist() == [[0, 1, 3, 6], [7, 9, -1, -1], [14, -1, -1, -1]]
    assert counts.tolist() == [3, 1, 0]
    assert predicts[paths[paths >= 0]].tolist() == [11, 13, 16, 7, 12, 13, 5]


def sample(sampler, tokens, links, transitions, **options):
    """The p-value of the first two tokens against a Markov chain; a short round is continued."""
    requests, nodes = tokens.shape
    found = results(requests, nodes)
    names = ("retrive_index", "retrive_next_token", "retrive_next_sibling")
    sampler(
        **found,
        **dict(zip(names, links, strict=True)),
        candidates=tokens,
        uniform_samples=torch.rand(requests, nodes),
        uniform_samples_for_final_sampling=torch.rand(requests),
        target_probs=transitions[tokens],
        **options,
    )
    first, second = found["predicts"][found["accept_index"][:, :2]].long().T
    continued = transitions[first].multinomial(1)[:, 0]
    second = torch.where(found["accept_token_num"] > 0, second, continued)
    expected = (transitions[0, :, None] * transitions).flatten().double()
    counts = torch.bincount(first * 4 + second, minlength=16)
    return chisquare(counts, expected / expected.sum() * requests).pvalue


@pytest.fixture
def transitions():
    torch.manual_seed(0)
    return (torch.randn(4, 4) * 0.7).softmax(1)


@pytest.mark.parametrize(("threshold", "is_exact"), [(1.0, True), (0.85, False)])
def test_tree_sampling_keeps_the_targets_distribution_unless_told_to_be_lenient(
    transitions, threshold, is_exact
):
    tokens = torch.tensor([[0, 1, 3, 2, 0, 3, 1]] * 8000)
    links = build([1] * len(tokens))[2]
    p_value = sample(sampling_ops.sample_tree, tokens, links, transitions, threshold_acc=threshold)
    assert p_value > 0.01 if is_exact else p_value < 1e-9


def test_rejection_sampling_keeps_the_targets_distribution(transitions):
    requests, proposals = 8000, torch.randn(4, 4).softmax(1)
    tokens = torch.zeros(requests, 3, dtype=torch.long)
    for step in (1, 2):
        tokens[:, step] = proposals[tokens[:, step - 1]].multinomial(1)[:, 0]
    chain = (
        torch.arange(requests * 3).view(-1, 3),
        torch.tensor([[1, 2, -1]] * requests),
        torch.full((requests, 3), -1),
    )
    drawn_from = proposals[tokens[:, :2]]
    sampler = sampling_ops.sample_chain
    assert sample(sampler, tokens, chain, transitions, draft_probs=drawn_from) > 0.01


def test_top_k_and_top_p_keep_the_smallest_sufficient_set():
    probs = torch.tensor([[0.1, 0.4, 0.2, 0.3]] * 3)
    expected = torch.tensor([[0, 1, 0, 0], [0, 4 / 7, 0, 3 / 7], [0.1, 0.4, 0.2, 0.3]])
    torch.testing.assert_close(
        sampling_ops.keep_top_k(probs, torch.tensor([1, 2, 2**30])), expected
    )
    torch.testing.assert_close(
        sampling_ops.keep_top_p(probs, torch.tensor([0.3, 0.6, 1])), expected
    )


def murmur3(data):
    """The published algorithm, for whole words and seed 0."""

    def rotate(x, bits):
        return (x << bits | x >> 32 - bits) % 2**32

    state = 0
    for at in range(0, len(data), 4):
        word = int.from_bytes(data[at : at + 4], "little")
        state ^= rotate(word * 0xCC9E2D51 % 2**32, 15) * 0x1B873593 % 2**32
        state = (rotate(state, 13) * 5 + 0xE6546B64) % 2**32
    state ^= len(data)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor % 2**32
    return state


def test_seeded_coins_are_murmur3_of_seed_position_and_column():
    assert murmur3(b"test") == 0xBA6BD213
    seeds, positions = [7, 2**40 + 3], [0, 900]
    as_given = (torch.tensor(values).to(torch.uint64) for values in (seeds, positions))
    found = sampling_ops.murmur_hash32(*as_given, torch.arange(3))
    for row, column in itertools.product(range(2), range(3)):
        key = seeds[row] + (positions[row] << 64) + (column << 96)
        assert found[row, column].item() == murmur3(key.to_bytes(16, "little"))


def test_slots_go_into_the_table_and_come_back_out():
    table, rows = torch.zeros(3, 8, dtype=torch.int32), torch.tensor([2, 0])
    starts, stops = torch.tensor([1, 3]), torch.tensor([6, 7])
    cache_ops.assign_slots(rows, table, starts, stops, torch.arange(10, 19), 2)
    assert table.tolist() == [[0, 0, 0, 15, 16, 17, 18, 0], [0] * 8, [0, 10, 11, 12, 13, 14, 0, 0]]
    assert cache_ops.extend_slots(rows, table, starts, starts + 2, 2, 2).tolist() == [
        10,
        11,
        15,
        16,
    ]
    drafts = torch.empty(8, dtype=torch.long)
    cache_ops.draft_slots(rows, table, starts, drafts, 2, 2)
    assert drafts.tolist() == [10, 11, 12, 13, 15, 16, 17, 18]


def test_accepted_nodes_pair_up_with_the_front_of_their_window():
    slots, paths = torch.arange(20, 28), torch.tensor([[0, 2, 3], [4, -1, -1]])
    to, source, bonus = torch.zeros(6).long(), torch.zeros(6).long(), torch.zeros(2).int()
    cache_ops.front_slots(torch.tensor([3, 1]), slots, to)
    cache_ops.accepted_slots(paths, slots, source, 6)
    cache_ops.bonus_tokens(torch.tensor([[5, 6, 7], [8, 0, 0]]), torch.tensor([3, 1]), bonus, 3, 2)
    assert (to.tolist(), source.tolist()) == ([20, 21, 22, 24, 0, 0], [20, 22, 23, 24, 0, 0])
    assert bonus.tolist() == [7, 8]
