"""The table of families, against the installed SGLang's own classes.

Most of them cannot run without a GPU, so each is called on a bare instance.
"""

import contextlib
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.arg_groups.speculative_hook import _auto_choose_speculative_params
from sglang.srt.model_executor.model_runner_components.attention_backend_setup import (
    configure_aux_hidden_state_capture,
)
from sglang.srt.models.registry import ModelRegistry

from sgl_eagle3.check import Launch
from sgl_eagle3.check.tree import choose_tree
from sgl_eagle3.checkpoint.families import FAMILIES, UNTAPPED, ids_for, taps_of
from sgl_eagle3.checkpoint.target import TargetSpec
from sgl_eagle3.findings import Findings
from sgl_eagle3_srt.models.aux_hidden_states import enable_aux_hidden_states

pytestmark = pytest.mark.both_versions

LAYERS = 12
METHOD = "set_eagle3_layers_to_capture"
# Drafts, models that generate nothing by autoregression, and a wrapper around another engine.
NO_TARGET = re.compile(r"NextN|MTP|Eagle|Assistant|Embedding|Decision|Diffusion|MindSpore")
SINCE_1_0_1 = {"FlintForCausalLM", "MiniCPM5ForCausalLM", "MistralLarge4ForCausalLM"}
# These pass the call on to a text model of another class.
WRAPPED = {
    "Gemma3ForConditionalGeneration": "Gemma3ForCausalLM",
    "KimiK25ForConditionalGeneration": "DeepseekV3ForCausalLM",
    "Llama4ForConditionalGeneration": "Llama4ForCausalLM",
}
IDS = ([1, 5, 8], [2, 6, 9], [0, 3, 10], [5, 1, 8], [1], [4, 8, LAYERS])
TAPS = ((2, 6, 9), (1, 4, 7), (0, 1, 5), (3, 5, 11), (1,), (2,), (4, 6, LAYERS))


@pytest.fixture(scope="module")
def classes():
    return {name: ModelRegistry.models[name] for name in ModelRegistry.get_supported_archs()}


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [SimpleNamespace() for _ in range(LAYERS)]
        self.norm, self.layers_to_capture = SimpleNamespace(), []

    def set_eagle3_layers_to_capture(self, layers):
        self.layers_to_capture = layers


@contextlib.contextmanager
def bare(classes, name):
    """An instance without weights, and the decoder that it instructs."""
    model = object.__new__(classes[name])
    torch.nn.Module.__init__(model)
    if name in WRAPPED:
        with bare(classes, WRAPPED[name]) as (inner, decoder):
            model.language_model = inner
            yield model, decoder
        return
    sizes, group = SimpleNamespace(num_hidden_layers=LAYERS), SimpleNamespace(is_last_rank=True)
    vars(model).update(config=SimpleNamespace(**vars(sizes), text_config=sizes), pp_group=group)
    decoder = Decoder()
    model._modules.update(model=decoder, language_model=decoder)
    module = sys.modules[getattr(model, METHOD).__module__]
    parallel = lambda: SimpleNamespace(pp_group=group)  # noqa: E731
    with mock.patch.object(module, "get_parallel", parallel, create=True):
        yield model, decoder


def captured(classes, name, ids):
    with bare(classes, name) as (model, decoder):
        getattr(model, METHOD)(ids)
    return tuple(sorted(decoder.layers_to_capture))


def present(classes):
    return {name: family for name, family in FAMILIES.items() if name in classes}


def test_the_table_has_every_family_and_no_other(classes):
    tapped = {name for name, each in classes.items() if hasattr(each, METHOD)}
    assert {name for name in tapped if not NO_TARGET.search(name)} - set(FAMILIES) == set()
    assert set(FAMILIES) - tapped <= SINCE_1_0_1 - set(classes)


def test_no_refused_target_can_give_states(classes):
    refused = [classes[name] for name in UNTAPPED if name in classes]
    assert len(refused) > 100
    assert [each for each in refused if hasattr(each, METHOD)] == []
    assert [each for each in refused if each.__getattr__ is not torch.nn.Module.__getattr__] == []


def test_each_class_reads_ids_and_takes_defaults_as_the_table_says(classes):
    for name, family in present(classes).items():
        assert captured(classes, name, None) == family.default_taps(LAYERS), name
        for ids in IDS:
            assert captured(classes, name, ids) == taps_of(ids, family.ids, LAYERS), (name, ids)


def test_the_ids_that_we_write_give_stock_sglang_the_same_taps(classes):
    for name, family in present(classes).items():
        for taps in TAPS:
            if ids := ids_for(taps, family.ids):
                assert captured(classes, name, ids) == taps, (name, taps)
            else:
                assert (family.ids, taps) == ("first-is-1", (1,))


def test_the_server_asks_every_class_for_exactly_the_planned_taps(classes):
    others = dict.fromkeys(("dflash_use_aux_hidden_state", "dflash_target_layer_ids", "is_dspark"))
    for name in present(classes):
        for taps in TAPS:
            with bare(classes, name) as (model, decoder):
                enable_aux_hidden_states(configure_aux_hidden_state_capture, model, taps, others)
            ours = [LAYERS] * hasattr(decoder.norm, "final_tap")
            assert (*decoder.layers_to_capture, *ours) == taps, (name, taps)


def test_a_head_that_recommends_nothing_gets_sglangs_default_tree(classes):
    arguments = SimpleNamespace(speculative_algorithm="EAGLE3")
    module = sys.modules[_auto_choose_speculative_params.__module__]
    for name, family in present(classes).items():
        target = TargetSpec(name="", hidden_size=1, vocab_size=1, family=family, architecture=name)
        tree = choose_tree(None, target, Launch(), Findings())
        with mock.patch.object(module, "resolving_view", lambda given: given):
            stock = _auto_choose_speculative_params(arguments, name)
        assert (tree.steps, tree.topk, tree.draft_tokens) == tuple(stock), name
