"""The kernel and its reference, against a softmax for each query over the keys it should see."""

import itertools
import random

import pytest
import torch
from torch.testing import assert_close

from sgl_eagle3_srt.cpu.kernels.attention import Layer, Layout, attend

SLOTS, CONTEXT = 2400, 600


def random_tree(nodes, rng):
    mask = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        mask[node] |= mask[rng.randrange(node)]
    return mask


def one_query(q, keys, values, scale, sinks):
    group = len(q) // keys.shape[1]
    keys, values = (x.repeat_interleave(group, 1).double() for x in (keys, values))
    scores = torch.einsum("hd,khd->hk", q.double(), keys) * scale
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None]], 1)
    return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(keys)], values).float().flatten()


@pytest.mark.parametrize("mode", ["prefill", "decode", "tree"])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(9, 3, 64), (2, 2, 20), (20, 1, 8)])
def test_attention(kernels, mode, heads, kv_heads, dim):
    rng = random.Random(0)
    for window, has_sinks in itertools.product([-1, 0, 2, 11], [False, True]):
        prefixes = [0, rng.randrange(1, 9), rng.randrange(251, 256)]  # a span ends in the last
        counts = {"prefill": [19, 1, 7], "decode": [1] * 3, "tree": [8] * 3}[mode]
        masks = [random_tree(n, rng) if mode == "tree" else torch.ones(n, n).tril() for n in counts]
        table, rows = torch.randperm(SLOTS).int().view(4, CONTEXT), [3, 0, 2]
        slot_map = torch.randperm(SLOTS) if window >= 0 else None
        k_cache, v_cache = torch.randn(2, SLOTS, kv_heads, dim)
        sinks = torch.randn(heads) + 2 if has_sinks else None
        widths = [heads * dim, kv_heads * dim, kv_heads * dim]
        q, k, v = (torch.randn(sum(counts), sum(widths)) * 2).split(widths, 1)
        spans = list(zip(rows, prefixes, counts, strict=True))
        new_slots = torch.cat([table[row, start : start + n] for row, start, n in spans])
        lengths = torch.tensor(prefixes) + (0 if mode == "tree" else torch.tensor(counts))
        starts = torch.tensor([0, *itertools.accumulate(counts)])
        tree = torch.stack(masks) if mode == "tree" else None

        layout = Layout(table, torch.tensor(rows), lengths, starts, tree)
        layer = Layer(k_cache, v_cache, 0.3, window, sinks, slot_map)
        found = attend(q, k, v, new_slots, layout, layer)

        own = torch.arange(SLOTS) if slot_map is None else slot_map
        assert_close(k_cache[own[new_slots]].flatten(1), k)
        assert_close(v_cache[own[new_slots]].flatten(1), v)
        expected = []
        for (row, prefix, _), mask in zip(spans, masks, strict=True):
            for sees in mask:
                path = [*range(prefix), *(prefix + sees.nonzero()[:, 0]).tolist()]
                slots = own[table[row, path[-window - 1 :] if window >= 0 else path]]
                query = q[len(expected)].view(heads, dim)
                expected.append(one_query(query, k_cache[slots], v_cache[slots], 0.3, sinks))
        assert_close(found, torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [-1, 300])
def test_a_token_gives_the_same_bits_in_prefill_decode_and_a_chain(c_kernels, dtype, window):
    """Threads share the keys of a few queries, and never those of a prefill."""
    table, row = torch.randperm(CONTEXT).int()[None], torch.zeros(1, dtype=torch.long)
    caches, q = torch.randn(2, CONTEXT, 3, 64).to(dtype), torch.randn(CONTEXT, 9 * 64).to(dtype)

    def attended(first, last, mask=None, dtype=dtype):
        queries, length = q[first:last].to(dtype), last if mask is None else first
        layout = Layout(table, row, row + length, torch.tensor([0, last - first]), mask)
        unused = queries[:, : 3 * 64]
        return attend(queries, unused, unused, None, layout, Layer(*caches.to(dtype), 0.1, window))

    prefill = attended(0, CONTEXT)
    assert torch.equal(prefill, attended(0, CONTEXT, dtype=torch.float32).to(dtype))
    for first, last in [(3, 4), (256, 257), (599, 600), (508, 516), (250, 266)]:
        chain = torch.ones(1, last - first, last - first).tril().bool()
        assert torch.equal(attended(first, last), prefill[first:last])
        assert torch.equal(attended(first, last, chain), prefill[first:last])


def test_keys_of_another_width_than_the_cache_are_refused(kernels):
    one = torch.ones(1, dtype=torch.long)
    layout = Layout(torch.zeros(2, 4, dtype=torch.int32), one, one, torch.arange(2))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        attend(*torch.ones(3, 1, 32), one, layout, Layer(*torch.zeros(2, 8, 2, 32), scale=1.0))
