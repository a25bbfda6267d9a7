"""A real adapter on the target, through SGLang's torch backend for LoRA."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from support import eagle, tiny
from support.eagle import EAGER, GOVERNOR, LOOKUP, TREE, flags
from support.trainer import HARDWARE

RANK, MODULES = 8, ("q_proj", "k_proj", "v_proj", "o_proj")


def write_adapter(target, folder):
    """Returns the target with the adapter merged into it."""
    torch.manual_seed(0)
    merged, tensors = copy.deepcopy(target.model), {}
    for name, layer in merged.named_modules():
        if name.endswith(MODULES):
            a = 0.05 * torch.randn(RANK, layer.in_features)
            b = 0.05 * torch.randn(layer.out_features, RANK)
            layer.weight += b @ a
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": MODULES}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return SimpleNamespace(model=merged)


@pytest.mark.both_versions
def test_lookup_drafts_and_the_governor_stays_off(launch, target, head, tmp_path):
    adapted, prompts = write_adapter(target, tmp_path), tiny.prompts(5, 21, 9)
    lora = ("--lora-paths", f"tuned={tmp_path}", "--lora-backend", "torch_native")
    adaptive = (*flags(target, head, TREE, EAGER), *LOOKUP, *GOVERNOR)
    with launch(*adaptive, *lora, env=HARDWARE) as server:
        answers = server.generate(
            input_ids=prompts,
            lora_path=["tuned", None, "tuned"],
            sampling_params={"temperature": 0, "max_new_tokens": 24, "ignore_eos": True},
            return_logprob=True,
        )
        status = eagle.status(server)
    for model, prompt, answer in zip((adapted, target, adapted), prompts, answers, strict=True):
        eagle.assert_is_targets(model, prompt, answer)
    assert eagle.accept_length(answers) > 1.5
    assert status["lookup"] and not status["governor"]
    [finding] = [each for each in status["findings"] if each["code"] == "not-steered"]
    assert "LoRA" in finding["message"]
