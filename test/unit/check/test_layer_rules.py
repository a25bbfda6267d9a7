"""The head's own layers: sizes, switches, positions, number formats and the list of tensors."""

import json

import pytest

from sgl_eagle3.checkpoint import Memory
from support.checkpoints import Pair, Tensor, labels, layer, only


@pytest.mark.parametrize(
    "claims",
    [
        {"head_dim": None},
        {"head_dim": 8},
        {"num_attention_heads": 8},
        {"num_attention_heads": None},
        {"num_key_value_heads": 4},
        {"num_hidden_layers": 12},
        {"intermediate_size": 999},
    ],
    ids=str,
)
def test_sizes_come_from_the_tensors(pair, claims):
    pair.config |= claims
    assert next(iter(claims)) in only(pair.report(), "repaired[geometry]").message
    plan = pair.plan()
    sizes = (plan.heads, plan.kv_heads, plan.head_dim, plan.layers, plan.intermediate_size)
    assert sizes == (4, 2, 16, 1, 48)


def test_attention_that_no_key_explains_is_refused(pair):
    pair.drop("head_dim", "num_attention_heads", "num_key_value_heads")
    assert "q_proj has 64 rows" in only(pair.report(), "error[geometry]").message


def test_tensor_parallelism_must_divide_the_head(pair):
    finding = only(pair.report(tp_size=8), "error[tp-size]")
    assert "8 does not divide its 4 attention heads" in finding.message
    assert "among 1, 2, 4," in finding.remedy
    assert pair.report(tp_size=4).findings == ()
    assert labels(pair.report(tp_size=8, dp_size=2, enable_dp_attention=True)) == []
    assert pair.report(tp_size=8, dp_size=2).verdict == "unusable"


def test_a_later_layers_input_norm_is_its_hidden_norm(pair):
    pair.tensors |= layer("layers.1", 32, 32)
    pair.config["num_hidden_layers"] = 2
    only(pair.report(), "repaired[dialect]")
    assert (pair.plan().layers, pair.plan().unused_tensors) == (2, ("t2d",))
    pair.tensors["layers.1.hidden_norm.weight"] = Tensor((32,))
    assert pair.plan().unused_tensors == ("layers.1.input_layernorm.weight", "t2d")


@pytest.mark.parametrize(
    ("switch", "shapes"),
    [
        ("norm_before_fc", {"input_norm": (96,)}),
        ("fc_norm", {f"model.fc_norm.{i}": (32,) for i in range(3)}),
        ("fc_norm", {f"aux_norm_{level}": (32,) for level in ("low", "mid", "high")}),
        ("qk_norm", {f"midlayer.self_attn.{name}_norm": (16,) for name in "qk"}),
    ],
)
def test_a_switch_that_leaves_tensors_is_read_from_them(pair, switch, shapes):
    pair.tensors |= {f"{name}.weight": Tensor(shape) for name, shape in shapes.items()}
    only(pair.report(), "repaired[switch]")
    assert pair.plan().switches == (switch,)


def test_a_switch_without_its_tensor_is_off(pair):
    pair.config["fc_norm"] = True
    only(pair.report(), "repaired[switch]")
    assert pair.plan().switches == ()


def test_switches_without_tensors_are_read_from_the_config(pair):
    pair.as_speculators(norm_output=True, norm_before_residual=True)
    assert pair.plan().switches == ("norm_before_residual", "norm_output")
    pair.drop("norm_before_residual", "norm_output")
    assert pair.plan().switches == ("norm_before_residual",)
    assert "warning[switch-guessed]" in labels(pair.report())


def test_biases_are_read_from_the_tensors(pair):
    pair.tensors["fc.bias"] = Tensor((32,))
    only(pair.report(), "repaired[switch]")
    assert (pair.plan().fc_bias, pair.plan().o_bias) == (True, False)


def test_a_missing_tensor_is_named(pair):
    pair.drop("midlayer.mlp.down_proj.weight")
    assert "layers.0.mlp.down_proj.weight" in only(pair.report(), "error[tensor-missing]").message


def test_a_misshapen_tensor_is_named_with_both_shapes(pair):
    pair.tensors["midlayer.self_attn.v_proj.weight"] = Tensor((32, 32))
    message = only(pair.report(), "error[tensor-shape]").message
    assert "midlayer.self_attn.v_proj.weight is [32, 32]; the others call for [32, 64]" in message


def test_a_tensor_without_a_place_is_never_passed_over(pair):
    pair.tensors["midlayer.gate.weight"] = Tensor((4,))
    pair.tensors["midlayer.self_attn.rotary_emb.inv_freq"] = Tensor((8,))
    message = only(pair.report(), "warning[tensor-unused]").message
    assert message.splitlines()[1:] == ["midlayer.gate.weight"]


@pytest.mark.parametrize(
    ("claims", "theta", "scaling"),
    [
        ({}, 10000, None),
        ({"rope_theta": 5e5, "rope_scaling": None}, 5e5, None),
        ({"rope_parameters": {"rope_theta": 1e6, "rope_type": "default"}}, 1e6, None),
        (
            {"rope_scaling": {"type": "yarn", "factor": 4.0}},
            10000,
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        ),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}, 10000, None),
    ],
)
def test_rope_is_the_heads_own(pair, claims, theta, scaling):
    pair.config |= claims
    assert (pair.plan().rope_theta, pair.plan().rope_scaling) == (theta, scaling)


def test_two_rope_bases_get_a_warning(pair):
    pair.config |= {"rope_theta": 5e5, "rope_parameters": {"rope_theta": 1e4}}
    only(pair.report(), "warning[rope]")
    assert pair.plan().rope_theta == 1e4


def test_a_short_head_is_served_and_offered_a_window(pair):
    finding = only(pair.report(context_length=4096), "repaired[context]")
    assert "--speculative-draft-window-size 512" in finding.remedy
    assert pair.plan(context_length=4096).max_positions == 4096


def test_overrides_reach_the_target(pair):
    assert pair.plan(json_model_override_args='{"num_hidden_layers": 20}').taps == (2, 10, 17)


@pytest.mark.parametrize(
    ("claims", "window", "expected"),
    [
        ({"use_sliding_window": True}, 64, ["repaired[window]"]),
        ({"layer_types": ["sliding_attention"]}, 64, ["repaired[window]"]),
        ({"use_sliding_window": False}, None, []),
        ({"layer_types": ["full_attention"]}, None, []),
        ({"layer_types": ["sliding_attention", "full_attention"]}, None, ["warning[window]"]),
        ({}, None, ["warning[window]"]),
    ],
)
def test_a_window_applies_only_when_it_is_meant(pair, claims, window, expected):
    pair.config |= {"sliding_window": 64} | claims
    assert (pair.plan().sliding_window, labels(pair.report())) == (window, expected)


@pytest.mark.parametrize(
    ("target", "flag", "dtype", "expected"),
    [
        ({}, "auto", "bfloat16", ["repaired[dtype]"]),
        ({}, "half", "float16", []),
        ({"torch_dtype": "float32"}, "auto", "float16", []),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "half")
        + ("bfloat16", []),
    ],
)
def test_the_head_computes_in_the_targets_dtype(pair, target, flag, dtype, expected):
    pair.config["torch_dtype"] = "float16"
    pair.target |= target
    assert (pair.plan(dtype=flag).dtype, labels(pair.report(dtype=flag))) == (dtype, expected)


@pytest.mark.parametrize(
    ("flags", "quantization", "expected"),
    [
        ({"quantization": "awq"}, None, ["repaired[quantization]"]),
        ({"speculative_draft_model_quantization": "gptq"}, None, ["repaired[quantization]"]),
        ({"quantization": "awq", "speculative_draft_model_quantization": "unquant"}, None, []),
        ({"speculative_draft_model_quantization": "fp8"}, "fp8", []),
    ],
)
def test_a_plain_head_inherits_no_quantization(pair, flags, quantization, expected):
    report = pair.report(**flags)
    assert (report.plan.quantization, labels(report)) == (quantization, expected)


def as_fp8(pair: Pair) -> None:
    for name in [name for name in pair.tensors if name.endswith("_proj.weight")]:
        pair.tensors[name].dtype = "F8_E4M3"
        pair.tensors[f"{name}_scale"] = Tensor((), "F32")


def test_a_quantized_head_must_say_how(pair):
    as_fp8(pair)
    assert "error[quantization]" in labels(pair.report())
    pair.config["quantization_config"] = {"quant_method": "fp8"}
    assert (pair.plan().quantization, pair.report().findings) == ("fp8", ())


def test_modelopts_file_counts_only_if_it_names_an_algorithm(pair):
    file = pair.write().head / "hf_quant_config.json"
    file.write_text('{"quantization": {"quant_algo": null}}')
    assert (pair.plan().quantization, pair.report().findings) == (None, ())
    file.write_text('{"quantization": {"quant_algo": "FP8"}}')
    as_fp8(pair)
    assert pair.plan().quantization == "modelopt_fp8"


def test_a_packed_head_takes_its_sizes_from_the_config(pair):
    for name in [name for name in pair.tensors if name.endswith("_proj.weight")]:
        pair.drop(name)
        pair.tensors[name.replace(".weight", ".qweight")] = Tensor((4, 4), "I32")
    pair.config["quantization_config"] = {"quant_method": "awq"}
    report = pair.report(quantization="awq_marlin")
    assert (report.plan.quantization, report.plan.heads, report.findings) == ("awq", 4, ())


def test_memory_is_estimated_per_rank(pair):
    whole = 32 * 96 + 4 * 32  # fc and the norms
    split = (64 + 32 + 32) * 64 + 32 * 64 + 3 * 48 * 32 + 100 * 32
    assert pair.plan(tp_size=2, max_running_requests=10).memory == Memory(
        weights=2 * (whole + split // 2) + 8 * 100,
        kv_per_token=2 * 16 * 2,
        graph_buffers=10 * 32 * 2 + 10 * 4 * (96 * 2 + 100 * 4),
    )


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("saved", [{"rope_parameters": {"rope_theta": 5e4}}, {"rope_theta": 5e4}])
@pytest.mark.parametrize("more", [{}, {"rope_theta": 1e6}, {"partial_rotary_factor": 0.25}])
def test_a_yarn_override_scales_the_head_from_its_own_base(pair, key, saved, more):
    pair.config |= saved
    report = pair.report(json_model_override_args=json.dumps({key: YARN | more}))
    assert (report.plan.rope_theta, report.plan.rope_scaling) == (5e4, YARN)
    assert labels(report) == ["repaired[override]"] * bool(more)


@pytest.mark.parametrize(
    "override",
    [
        {"rope_theta": 1e6},
        {"rope_parameters": None},
        {"rms_norm_eps": 0.5},
        {"architectures": ["Qwen2ForCausalLM"]},
        {"sliding_window": 8, "use_sliding_window": True},
    ],
)
def test_other_overrides_of_the_target_leave_the_head_as_it_was_trained(pair, override):
    pair.config["rope_parameters"] = {"rope_theta": 5e4}
    assert pair.plan(json_model_override_args=json.dumps(override)) == pair.plan()
