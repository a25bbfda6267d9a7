"""Targets of every kind: planned, refused, or checked as far as their config allows."""

import json
from dataclasses import replace

import pytest

from sgl_eagle3.check import Launch, Tree, check
from sgl_eagle3.checkpoint.export import sglang_config, stock_gaps
from sgl_eagle3.cli.main import main
from support.checkpoints import IDS, Pair, Tensor, labels, only

SIZES = ("hidden_size", "num_hidden_layers", "vocab_size", "max_position_embeddings")
TREE = {"speculative_num_steps": 3, "speculative_eagle_topk": 2, "speculative_num_draft_tokens": 6}


def on(pair, architecture, under=None, **more):
    pair.target |= more
    if under:
        pair.target[under] = {key: pair.target.pop(key) for key in (*SIZES, *more)}
    pair.target["architectures"] = [architecture]
    return pair


@pytest.mark.parametrize(
    ("architecture", "under", "taps"),
    [
        ("Qwen3_5MoeForConditionalGeneration", "text_config", (2, 6, 9)),
        ("MiniMaxM3SparseForConditionalGeneration", "text_config", (3, 7, 10)),
        ("MiniMaxM3SparseForCausalLM", None, (2, 6, 9)),
        ("InternS1ProForConditionalGeneration", "llm_config", (2, 6, 9)),
        ("LongcatFlashNgramForCausalLM", None, (2, 6, 9)),
    ],
)
def test_the_architecture_decides_the_default_taps(pair, architecture, under, taps):
    report = on(pair, architecture, under).report()
    assert (report.plan.taps, report.plan.tree, report.findings) == (taps, Tree(3, 1, 4), ())


def test_gemma_3_as_published_leaves_its_vocabulary_and_context_to_defaults(pair):
    pair.drop("t2d")
    pair.config |= {"vocab_size": 262208, "max_position_embeddings": 131072}
    text = {"hidden_size": 32, "num_hidden_layers": 12}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    pair.target = {"model_type": "gemma3", "text_config": text, "torch_dtype": "float32"}
    report = pair.report()
    only(report, "warning[tap-content]")
    assert (report.plan.max_positions, report.plan.dtype) == (131072, "bfloat16")


def test_a_config_that_lists_every_expert_is_read(pair):
    formats = {f"layers.{i}.experts.w1": {"quant_algo": "NVFP4"} for i in range(50_000)}
    pair.target["quantization_config"] = {"quantized_layers": formats}
    assert len(json.dumps(pair.target)) > 2 << 20 and pair.plan()


@pytest.mark.parametrize(
    ("ids", "taps", "expected"),
    [
        ([1, 5, 8], (2, 6, 9), []),
        ([2, 6, 9], (2, 6, 9), []),
        ([3, 5, 8], (3, 5, 8), ["warning[taps-guessed]"]),
    ],
)
def test_deepseek_keeps_the_taps_that_sglang_gives_it(pair, ids, taps, expected):
    pair.config["eagle_config"] = {IDS: ids}
    report = on(pair, "DeepseekV3ForCausalLM").report()
    assert (report.plan.taps, labels(report)) == (taps, expected)


@pytest.mark.parametrize("taps", [(2, 6, 9), (1, 4, 7), (0, 1, 5), (3, 5, 12), (1,)])
def test_any_taps_survive_a_config_written_for_deepseek(tmp_path, taps):
    sound = on(Pair.sound(tmp_path), "DeepseekV3ForCausalLM").plan()
    pair = on(Pair.sound(tmp_path, fc_in=32 * len(taps)), "DeepseekV3ForCausalLM")
    pair.config = sglang_config(plan := replace(sound, taps=taps))
    report = pair.report()
    assert (report.plan.taps, report.findings) == (taps, ())
    assert ("no layer id" in str(stock_gaps(plan))) == (taps == (1,))


def test_convert_writes_ids_for_the_targets_rule(pair):
    on(pair, "KimiK25ForConditionalGeneration", "text_config").as_speculators(**{IDS: [3, 5, 8]})
    assert main(["convert", *pair.write().paths, "--out", str(pair.root / "out")]) == 0
    config = json.loads((pair.root / "out/config.json").read_text())
    assert config["eagle_config"][IDS] == [3, 5, 8]


@pytest.mark.parametrize("architecture", ["Gemma2ForCausalLM", "DeepseekV4ForCausalLM"])
def test_a_target_that_gives_no_states_is_refused(pair, architecture, monkeypatch):
    assert architecture in only(on(pair, architecture).report(), "error[no-taps]").message
    only(pair.report(sglang_version=(1, 0, 2)), "warning[not-checked]")
    monkeypatch.setenv("SGLANG_EXTERNAL_MODEL_PACKAGE", "ours")
    only(pair.report(), "warning[not-checked]")


def test_a_head_without_taps_needs_none_from_its_target(pair):
    pair.drop("fc.weight", "midlayer.hidden_norm.weight")
    pair.config["eagle_config"] = {"use_aux_hidden_state": False}
    only(on(pair, "Gemma2ForCausalLM").report(), "warning[not-checked]")


@pytest.mark.parametrize(
    ("spoil", "label"),
    [
        (lambda pair: pair.target.update(vocab_size=2000), "error[vocabulary]"),
        (lambda pair: pair.tensors.update({"fc.weight": Tensor((32, 90))}), "error[fc-width]"),
        (lambda pair: pair.config.update(dflash_config={}), "error[head-kind]"),
        (lambda pair: pair.config.update(hidden_size="wide"), "error[config-invalid]"),
    ],
)
def test_an_unknown_family_is_checked_as_far_as_its_config_allows(pair, spoil, label):
    on(pair, "NovelForCausalLM", rope_theta=[1, 2], num_attention_heads=[4, 8])
    _, _, checked, skipped = only(pair.report(), "warning[not-checked]").message.split("\n")
    assert "the width, the vocabulary" in checked and "the taps" in skipped
    spoil(pair)
    only(pair.report(), label)


def test_sizes_that_a_config_omits_are_named_as_not_checked(pair):
    del pair.target["hidden_size"]
    message = only(pair.report(), "warning[not-checked]").message
    assert "not checked: the width, the taps" in message
    only(check(pair.paths[0], str(pair.root / "absent")), "error[not-found]")


def test_several_residual_streams_widen_each_tap(tmp_path):
    glm = "Glm5NextForConditionalGeneration"
    assert on(Pair.sound(tmp_path), glm, "text_config", hc_mult=4).plan()
    only(on(Pair.sound(tmp_path), glm, "text_config", mhc=True).report(), "error[fc-width]")
    wide = on(Pair.sound(tmp_path, fc_in=3 * 4 * 32), glm, "text_config", mhc=True)
    wide.config["target_hidden_size"] = 4 * 32
    assert "streams" in only(wide.report(), "warning[not-checked]").message


@pytest.mark.parametrize("architecture", ["Qwen3NextForCausalLM", "Gemma4ForCausalLM"])
def test_backends_and_the_chain_stay_sglangs_where_it_has_rules_of_its_own(pair, architecture):
    pair.config["eagle_config"] = {"recommended": {"steps": 3, "topk": 4, "draft_tokens": 8}}
    report = on(pair, architecture).report(gpus=("10.0",))
    assert (report.plan.tree, report.findings) == (Tree(3, 1, 4), ())
    assert (report.plan.attention_backend, report.plan.changed_backends) == (None, ())


@pytest.mark.parametrize(
    ("architecture", "flags", "topk", "expected"),
    [
        ("Qwen3NextForCausalLM", {"linear_attn_decode_backend": "flashinfer"}, 2, []),
        ("Qwen3NextForCausalLM", {"enable_linear_replayssm_spec": True}, 1, ["repaired[tree]"]),
        (
            "Glm5NextForConditionalGeneration",
            {"linear_attn_decode_backend": "flashinfer"},
            1,
            ["repaired[tree]"],
        ),
        ("Gemma4ForCausalLM", {}, 1, ["repaired[tree]"]),
        ("Gemma4ForCausalLM", {"corrects_tree_window": True, "attention_backend": "triton"}, 2, []),
    ],
)
def test_a_tree_meets_the_limits_of_the_family(pair, architecture, flags, topk, expected):
    report = on(pair, architecture).report(**TREE, **flags)
    assert (report.plan.tree.topk, labels(report)) == (topk, expected)


@pytest.mark.parametrize(
    ("changes", "flags", "label"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, {}, "error[dialect]"),
        ({"target_hidden_size": 64}, {}, "error[fc-width]"),
        ({"intermediate_size": 8}, {}, "error[geometry]"),
        ({"draft_vocab_size": 8}, {}, "error[draft-vocabulary]"),
        ({"tie_word_embeddings": True}, {}, "warning[lm-head]"),
        ({}, {"speculative_algorithm": "EAGLE"}, "warning[algorithm]"),
        ({}, {"device": "cpu", "attention_backend": "fa3"}, "repaired[backend]"),
    ],
)
def test_a_launch_left_to_sglang_keeps_what_was_established(pair, changes, flags, label):
    pair.config |= changes
    report = on(pair, "NovelForCausalLM").report(**flags)
    assert (labels(report), report.plan) == ([label, "warning[not-checked]"], None)
    assert ("none needed" in report.findings[0].remedy) == label.startswith("repaired")


@pytest.mark.parametrize(
    ("architecture", "skipped"), [("Qwen3ForCausalLM", []), ("DeepseekV3ForCausalLM", ["backends"])]
)
def test_backends_that_are_not_judged_are_reported_as_skipped(pair, architecture, skipped):
    report = check(*on(pair, architecture).write().paths, Launch(gpus=("9.0",)))
    assert report.plan and [each.part for each in report.skipped] == skipped
