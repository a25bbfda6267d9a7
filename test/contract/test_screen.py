"""The lm_head's screen leaves only a row's argmax exact, so no model may edit screened logits."""

import inspect
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.models.registry import ModelRegistry

from sgl_eagle3_srt.cpu.weights import SCREENED_MODELS, choose_accuracy

pytestmark = pytest.mark.both_versions


@pytest.mark.parametrize("name", sorted(SCREENED_MODELS))
def test_a_screened_model_leaves_its_logits_alone(name):
    model, _ = ModelRegistry.resolve_model_cls([name])
    assert model.__name__ == name
    assert "next_token_logits" not in inspect.getsource(model.forward)


@pytest.mark.parametrize(
    ("name", "is_screened"),
    [("LlamaForCausalLM", True), ("Gemma4UnifiedForConditionalGeneration", False)],
)
def test_no_other_model_is_screened(name, is_screened):
    model = type(name, (torch.nn.Module,), {})()
    model.logits_processor = torch.nn.Module()
    arguments = SimpleNamespace(enable_watermark=False)
    runner = SimpleNamespace(model=model, is_draft_worker=False, server_args=arguments)
    choose_accuracy(lambda _: None, runner)
    assert hasattr(model.logits_processor, "eagle3_accuracy") == is_screened
