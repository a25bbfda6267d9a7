"""Heads as people have reported them."""

import pytest

from support.checkpoints import IDS, Pair, Tensor, labels, only

VISION = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "vision_config": {},
}


def test_angelslims_own_key_names_outputs(pair):
    pair.config["aux_hidden_states_layer_ids"] = [3, 7, 10]
    finding = only(pair.report(), "warning[taps-guessed]")  # SGLang serves this one, by default
    assert f"{IDS} to [3, 7, 10]" in finding.remedy
    pair.config["architectures"] = ["Eagle3LlamaForCausalLM"]
    assert pair.plan().taps == (4, 8, 11)


def test_a_token_map_in_a_file_of_its_own_is_explained(pair):
    pair.drop("d2t", "t2d")
    finding = only(pair.report(speculative_token_map="ids.pt"), "error[token-map]")
    assert "--speculative-token-map" in finding.message and "d2t[i] =" in finding.remedy


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("fc.weight", Tensor((32, 96), "F8_E4M3")),
        ("fc.weight", Tensor((32, 48), "U8")),
        ("fc.qweight", Tensor((96, 4), "I32")),
        ("fc.weight_packed", Tensor((32, 12), "I32")),
        ("norm.weight", Tensor((32,), "F8_E4M3")),
    ],
)
def test_a_quantized_fc_or_norm_is_blamed_on_quantization(pair, name, tensor):
    pair.config["quantization_config"] = {"quant_method": "fp8"}
    pair.tensors["midlayer.mlp.up_proj.weight"].dtype = "F8_E4M3"
    pair.drop(f"{name.partition('.')[0]}.weight")
    pair.tensors[name] = tensor
    finding = only(pair.report(), "error[quantization]")
    assert name in finding.message and "unquantized head" in finding.remedy


def test_a_head_that_cannot_take_a_vision_targets_embeddings_is_given_its_own(tmp_path):
    narrow = Pair.sound(tmp_path / "narrow", hidden=24)
    narrow.config["target_hidden_size"] = 32
    narrow.tensors["embed_tokens.weight"] = Tensor((1000, 24))
    assert labels(narrow.report()) == []
    narrow.target |= VISION
    assert labels(narrow.report()) == ["warning[vision-target]", "repaired[image-embeddings]"]
    as_wide = Pair.sound(tmp_path / "as_wide")
    as_wide.target |= VISION
    assert labels(as_wide.report()) == ["warning[vision-target]"]
