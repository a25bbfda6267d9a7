"""The trainer drafts from all positions at once; the server, from one position, step by step."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from sgl_eagle3.checkpoint import SWITCHES, required_tensors
from sgl_eagle3.model import Head, UnrolledAttention
from sgl_eagle3.model.head import ALL
from support.tiny import PLAN

STEPS = 3


def served(head, taps, embedded, last):
    """The outputs of drafts after position `last`, with a plain growing KV cache."""
    cache, window = {}, head.plan.sliding_window or 1000

    def attend(layer, q, k, v):
        keys, values = cache[layer] = torch.cat(
            [cache.get(layer, k.new_empty(2, 0, *k.shape[1:])), torch.stack([k, v])], 1
        )
        age = torch.arange(len(keys))[-len(q) :, None] - torch.arange(len(keys))
        by_head = (x.transpose(0, 1) for x in (q, keys, values))
        visible = (age >= 0) & (age < window)
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*by_head, visible, enable_gqa=True).transpose(0, 1)

    state, positions, outputs = head.project(taps[: last + 1]), torch.arange(last + 1), []
    for _ in range(STEPS):
        output, state = head(state, embedded[positions], positions, attend)
        outputs.append(output[-1])
        state, positions = state[-1:], positions[-1:] + 1
    return torch.stack(outputs)


@pytest.mark.parametrize(
    "changes",
    [{}, {"layers": 2, "switches": SWITCHES}, {"sliding_window": 4}, {"sliding_window": 2}],
)
def test_unrolling_matches_drafting_in_value_and_gradient(changes):
    torch.manual_seed(0)
    head = Head(dataclasses.replace(PLAN, **changes))
    lengths, drafted = [9, 5], [4, 5]
    taps = [torch.randn(length, PLAN.fc_in) for length in lengths]
    embedded = [torch.randn(length + STEPS, PLAN.hidden_size) for length in lengths]
    starts = [(i, p) for i, n in enumerate(lengths) for p in range(n - drafted[i], n)]
    expected = torch.stack([served(head, taps[i], embedded[i], p) for i, p in starts], 1)

    attend = UnrolledAttention(lengths, drafted, head.plan.sliding_window)
    places = [(i, p) for i, length in enumerate(lengths) for p in range(length)]
    rows = torch.tensor([place in starts for place in places])
    state, outputs = head.project(torch.cat(taps)), []
    for step in range(STEPS):
        tokens = torch.stack([embedded[i][p + step] for i, p in places])
        positions = torch.tensor([p + step for _, p in places])
        output, state = head(state, tokens, positions, attend, rows)
        outputs.append(output)
        places, rows = starts, ALL

    assert_close(torch.stack(outputs), expected, atol=1e-4, rtol=1e-4)
    weights, probe = list(head.parameters()), torch.randn_like(expected)
    gradients = [torch.autograd.grad(y, weights, probe) for y in (torch.stack(outputs), expected)]
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("changes", [{"layers": 2, "switches": SWITCHES}, {"taps": ()}])
def test_the_state_dict_is_what_a_checkpoint_holds(changes):
    plan = dataclasses.replace(PLAN, lm_head="target", token_map="none", **changes)
    shapes = {name: tuple(weight.shape) for name, weight in Head(plan).state_dict().items()}
    assert shapes == required_tensors(plan)
