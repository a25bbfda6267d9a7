"""What lookup adds to a GPU's decode step. The kernels are only noted, and not run."""

import importlib.util
import sys
from array import array
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from sgl_eagle3.drafting.fused.drafter import FusedNgramDrafter
from sgl_eagle3.drafting.ngram import NgramProposer
from sgl_eagle3.drafting.ngram_drafter import NgramDrafter
from sgl_eagle3.drafting.tree import Beam
from sgl_eagle3_srt.adaptive.merger import ngram_drafter_for

TOPKS = pytest.mark.parametrize("topk", [1, 4], ids=["chain", "tree"])


class Launches(TorchDispatchMode):
    """The names of all that would reach a device, and the variants that Triton would compile."""

    def __init__(self):
        super().__init__()
        self.names, self.variants = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if not (operator.is_view or name == "new_empty"):
            self.names.append(name)
        return operator(*args, **kwargs or {})

    def kernel(self, kernel, *args, grid, warmup):
        backend = make_backend(GPUTarget("cuda", 90, 32))
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        self.names.append(kernel.__name__)
        self.variants.add((kernel.__name__, str(bind(*args)[1])))


@pytest.fixture
def launches(monkeypatch):
    launches = Launches()
    monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **kw: launches.kernel(*a, **kw))
    return launches


@pytest.fixture
def started(monkeypatch, launches):
    """Makes a `DraftMerger`, from copies of its modules that spare the import of SGLang."""
    monkeypatch.setitem(sys.modules, "sglang.srt.managers", SimpleNamespace(utils=None))
    for name in ("base.draft_trace", "adaptive.merger"):
        spec = importlib.util.find_spec(f"sgl_eagle3_srt.{name}")
        monkeypatch.setitem(sys.modules, spec.name, merger := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(merger)

    def start(topk, most_drafts):
        drafter = FusedNgramDrafter(NgramProposer(20, 100, 10, "cpu"), "cpu")
        drafter.compile(most_drafts, is_tree=topk > 1)
        return merger.DraftMerger(drafter)

    return start


def decode(launches, lookup, topk, requests, drafts):
    """One step, on tensors of SGLang's types and strides. Returns what it launched."""
    rows, lengths = torch.arange(requests).repeat(2, 1)  # an odd batch misaligns the second
    batch = SimpleNamespace(req_pool_indices=rows, seq_lens=lengths, reqs=range(requests))
    tokens = torch.arange(drafts).repeat(requests, 1)
    expanded = torch.arange(-1, topk * drafts).repeat(requests, 1)
    kept = torch.arange(drafts + 9).repeat(requests, 1)[:, :drafts]
    scores = torch.ones(requests, drafts + 9)[:, :drafts]
    result = SimpleNamespace(
        next_token_ids=torch.zeros(requests * (drafts + 1), dtype=torch.int32),
        accept_lens=torch.ones(requests, dtype=torch.int32),
        accept_index=torch.zeros(requests, drafts + 1, dtype=torch.int32),
    )
    launches.names.clear()
    with launches:
        if drafts:
            lookup.merge(batch, (tokens, scores, Beam(expanded, kept, topk) if topk > 1 else None))
        lookup.note_accepted(batch, result)
    return launches.names


@TOPKS
def test_a_step_is_four_launches_and_no_copy_to_the_host(launches, started, topk):
    merge, lookup = "merge_beam" if topk > 1 else "merge_chain", started(topk, 7)
    expected = ["clone", merge, "note_accepted", "add_"]
    assert decode(launches, lookup, topk, requests=3, drafts=7) == expected
    assert decode(launches, lookup, topk, requests=3, drafts=0) == ["note_accepted"]


@TOPKS
def test_nothing_compiles_after_start_up(launches, started, topk):
    lookup = started(topk, 32)
    compiled = set(launches.variants)
    for requests, drafts in [(1, 1), (16, 16), (3, 7), (2, 0), (5, 32), (2, 15), (1, 33)]:
        names = decode(launches, lookup, topk, requests, drafts)
        assert ("note_accepted" in names) == (drafts <= 32)

    prefill(launches, lookup, [5, 40, 17])
    assert len(compiled) == 2 + (topk > 1) and launches.variants == compiled


def prefill(launches, lookup, lengths):
    rows, texts = torch.arange(len(lengths)), [array("q", [1] * length) for length in lengths]
    requests = [
        Mock(
            kv=SimpleNamespace(req_pool_idx=row),
            extend_end=len(text),
            full_untruncated_fill_ids=text,
            get_fill_ids=text.__copy__,
        )
        for row, text in enumerate(texts)
    ]
    batch = SimpleNamespace(
        req_pool_indices=rows, seq_lens=torch.tensor(lengths), reqs=requests, decoding_reqs=None
    )
    launches.names.clear()
    with launches:
        lookup.start_texts(batch, first_tokens=rows)
    return list(launches.names)


def test_the_prompts_of_a_prefill_share_a_few_launches(launches, started):
    lookup = started(1, 7)
    one, many = prefill(launches, lookup, [40]), prefill(launches, lookup, [3, 900] * 10)
    assert one == many and len(many) <= 14, many


@pytest.mark.parametrize(
    ("device", "has_triton", "is_fused"),
    [("cuda", True, True), ("cuda", False, False), ("xpu", True, False)],
)
def test_a_gpu_with_triton_gets_the_kernels(monkeypatch, device, has_triton, is_fused):
    for cls in (NgramDrafter, FusedNgramDrafter):
        monkeypatch.setattr(cls, "__init__", lambda *_: None)
    monkeypatch.setitem(sys.modules, "triton", triton if has_triton else None)
    assert isinstance(ngram_drafter_for(None, device), FusedNgramDrafter) == is_fused
