"""Leftovers in a checkpoint, and sizes and types that other loaders would trip on."""

import json

import pytest

from sgl_eagle3.cli.main import main
from support.checkpoints import Tensor, layer, only


def convert(pair, to):
    return main(["convert", *pair.write().paths, "--out", str(pair.root / "out"), "--to", to])


@pytest.mark.parametrize(
    "name", ["old_d2t", "ema.midlayer.self_attn.q_proj.weight", "ema.fc.qweight", "layers.5.step"]
)
def test_a_stray_that_resembles_a_weight_is_only_a_warning(pair, name):
    pair.tensors[name] = Tensor((3,), "I64")
    report = pair.report()
    assert name in only(report, "warning[tensor-unused]").message
    assert (report.plan.layers, report.plan.quantization) == (1, None)


@pytest.mark.parametrize("to", ["sglang", "speculators"])
def test_a_head_for_a_float32_target_is_not_declared_float16(pair, to):
    pair.target["torch_dtype"] = "float32"
    assert convert(pair, to) == 0
    assert json.loads((pair.root / "out/config.json").read_text())["dtype"] == "float32"


def test_speculators_needs_a_width_that_the_heads_divide(pair, capsys):
    pair.tensors |= layer("midlayer", 32, 64, heads=6)
    pair.config["num_attention_heads"] = 6
    assert convert(pair, "speculators") == 1
    assert "a width that its number of heads does not divide" in capsys.readouterr().err


def test_an_adapter_beside_the_head_is_named(pair):
    pair.tensors["base_model.model.model.layers.0.mlp.up_proj.lora_A.weight"] = Tensor((8, 4))
    report = pair.report()
    assert report.plan and "merge it" in only(report, "warning[tensor-unused]").remedy


@pytest.mark.parametrize("missing", ["config.json", "model.safetensors"])
@pytest.mark.parametrize(
    ("file", "advice"), [("training_state.pt", "export it"), ("adapter_config.json", "merge it")]
)
def test_what_a_trainer_left_is_told_from_a_broken_download(pair, missing, file, advice):
    (pair.write().head / missing).rename(pair.head / file)
    assert advice in pair.check().findings[0].remedy
