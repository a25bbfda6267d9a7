"""`train` and `probe` on targets that read images, scale their embedding or have linear layers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from sgl_eagle3.check import Tree, check
from sgl_eagle3.cli.main import main
from sgl_eagle3.errors import UserError
from sgl_eagle3.model.drafter import TargetWeights
from sgl_eagle3.model.target import auto_class
from sgl_eagle3.train.design import plan_new_head
from support import tiny


@pytest.mark.parametrize("family", ["gemma3", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_a_head_is_trained_for_the_text_part(train, family, tmp_path, monkeypatch):
    monkeypatch.setattr("sgl_eagle3.train.verdict._WORTHWHILE_SHARE", 0)  # a chain at any depth
    target, head = tiny.Target(tmp_path / "target", family), tmp_path / "head"
    assert train(head, model=target.folder) == 0
    report = check(str(target.folder), str(head))
    assert [finding.code for finding in report.findings] == ["vision-target"]
    assert (report.plan.taps, report.plan.recommended) == ((2, 4, 5), Tree(3, 1, 4))
    stored = target.model.get_input_embeddings().weight  # not what Gemma's layer makes of it
    assert torch.equal(TargetWeights.load(target.folder).embedding, stored)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_probe_measures_a_head_on_the_text_part(family, tmp_path, capsys):
    target = tiny.Target(tmp_path / "target", family)
    head = tiny.TrainedHead(tmp_path / "head", target)
    (prompts := tmp_path / "prompts.txt").write_text("\n".join("abcdefgh"))
    main(["probe", *map(str, (target.folder, head.folder, "--prompts", prompts)), "--json"])
    assert (
        json.loads(capsys.readouterr().out)["accept_length"]["declared"] > 1.04
    )  # by chance, 1.004


def test_a_prediction_layers_matrices_are_not_taken_for_the_targets(tmp_path):
    folder = tiny.Target(tmp_path).folder
    own = load_file(folder / "model.safetensors")
    others = ("model.layers.8.embed_tokens.weight", "mtp.lm_head.weight")
    save_file({name: torch.zeros(2, 2) for name in others}, folder / "a.safetensors")
    weights = TargetWeights.load(folder)
    assert torch.equal(weights.embedding, own["model.embed_tokens.weight"])
    assert torch.equal(weights.lm_head, own["lm_head.weight"])


def test_a_head_for_an_mla_target_shares_its_keys_and_names_taps_by_that_rule(tmp_path):
    sizes = {"hidden_size": 7168, "num_hidden_layers": 61, "vocab_size": 129280, "v_head_dim": 128}
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 128)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v3"} | sizes | heads))
    plan = plan_new_head(tmp_path, None, None)
    assert (plan.kv_heads, plan.head_dim, plan.id_rule) == (8, 128, "first-is-1")


def test_targets_that_cannot_be_trained_for_are_refused_with_the_reason(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Gemma2ForCausalLM"]}')
    with pytest.raises(UserError, match="captures no hidden states"):
        plan_new_head(tmp_path, None, None)
    with pytest.raises(UserError, match="own code is never run"):
        auto_class("bailing_moe_v2")
