"""Heads with latent attention, and any head on a target that has it."""

import itertools
import json
from dataclasses import replace

import pytest

from sgl_eagle3.check import check
from sgl_eagle3.check.report import render_plan
from sgl_eagle3.checkpoint.plan import Mla
from sgl_eagle3.cli.main import main
from sgl_eagle3.errors import UserError
from support.checkpoints import IDS, Pair, Tensor, labels, only

ATTENTION = "layers.0.self_attn"
DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "kv_lora_rank": 512,
}
SIZES = Mla(q_lora_rank=24, kv_lora_rank=20, qk_nope_head_dim=8, qk_rope_head_dim=4, v_head_dim=6)


def latent_tensors(heads, sizes):
    shapes = {
        "q_a_proj": (sizes.q_lora_rank, 64),
        "q_a_layernorm": (sizes.q_lora_rank,),
        "q_b_proj": (heads * (sizes.qk_nope_head_dim + sizes.qk_rope_head_dim), sizes.q_lora_rank),
        "kv_a_proj_with_mqa": (sizes.kv_lora_rank + sizes.qk_rope_head_dim, 64),
        "kv_a_layernorm": (sizes.kv_lora_rank,),
        "kv_b_proj": (heads * (sizes.qk_nope_head_dim + sizes.v_head_dim), sizes.kv_lora_rank),
        "o_proj": (32, heads * sizes.v_head_dim),
    }
    return {f"{ATTENTION}.{name}.weight": Tensor(shape) for name, shape in shapes.items()}


@pytest.fixture
def mla(tmp_path):
    pair = Pair.sound(tmp_path, prefix="layers.0")
    pair.target |= DEEPSEEK
    pair.drop("head_dim", *(f"{ATTENTION}.{name}_proj.weight" for name in "qkv"))
    pair.tensors |= latent_tensors(4, SIZES)
    pair.config |= vars(SIZES) | {
        "architectures": ["Eagle3DeepseekV2ForCausalLM"],
        "model_type": "kimi_k2",
        "num_nextn_predict_layers": 1,  # copied from the target's
    }
    return pair


def test_a_sound_head_gets_a_plan_and_no_finding(mla):
    report = mla.report()
    plan = report.plan
    assert labels(report) == []
    assert (plan.mla, plan.heads, plan.kv_heads, plan.head_dim) == (SIZES, 4, 1, 12)
    assert (plan.taps, plan.embedding) == ((2, 6, 9), "target")
    assert json.loads(json.dumps(plan.to_json()))["mla"]["kv_lora_rank"] == 20
    assert "latent cache (MLA) of 24" in render_plan(plan)


def test_the_tensors_settle_every_size(mla):
    for heads, nope, rope, value in itertools.product((2, 8), (4, 16), (2, 16), (4, 10)):
        sizes = replace(SIZES, qk_nope_head_dim=nope, qk_rope_head_dim=rope, v_head_dim=value)
        mla.tensors |= latent_tensors(heads, sizes)
        report = mla.report()
        assert (report.plan.heads, report.plan.mla) == (heads, sizes)
        assert (
            f"v_head_dim is {value}; the config says 6"
            in only(report, "repaired[geometry]").message
        )


@pytest.mark.parametrize(("ids", "taps"), [([1, 5, 8], (2, 6, 9)), ([2, 5, 9], (2, 5, 9))])
def test_ids_are_read_as_the_target_reads_them(mla, ids, taps):
    mla.config["eagle_config"] = {IDS: ids}
    assert mla.plan().taps == taps


@pytest.mark.parametrize("algorithm", ["EAGLE", "NEXTN"])
def test_launched_as_eagle_it_is_switched(mla, algorithm):
    report = mla.report(speculative_algorithm=algorithm)
    assert (labels(report), report.plan.algorithm) == (["repaired[algorithm]"], "EAGLE3")


def test_vllms_name_for_the_class_is_translated(mla):
    mla.config["architectures"] = ["Eagle3DeepseekV3ForCausalLM"]
    assert "as Eagle3DeepseekV2ForCausalLM" in only(mla.report(), "repaired[dialect]").message


def with_a_second_layer(pair):
    pair.tensors["layers.1.mlp.up_proj.weight"] = Tensor((48, 32))
    pair.config["num_hidden_layers"] = 2


def with_one_query_projection(pair):
    pair.drop(f"{ATTENTION}.q_a_proj.weight", f"{ATTENTION}.q_b_proj.weight")
    pair.tensors[f"{ATTENTION}.q_proj.weight"] = Tensor((48, 64))


def with_tensor(name, *shape, dtype="BF16"):
    return lambda pair: pair.tensors.update({name: Tensor(shape, dtype)})


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (with_tensor("fc.weight", 32, 3 * 48), "fc-width"),
        (lambda pair: pair.drop("fc.weight"), "tensor-missing"),
        (lambda pair: pair.drop(f"{ATTENTION}.kv_b_proj.weight"), "tensor-missing"),
        (lambda pair: pair.drop(f"{ATTENTION}.kv_a_layernorm.weight"), "tensor-missing"),
        (with_tensor(f"{ATTENTION}.q_a_proj.weight", 24, 32), "tensor-shape"),
        (with_tensor(f"{ATTENTION}.q_b_proj.weight", 50, 24), "geometry"),
        (with_tensor(f"{ATTENTION}.kv_a_proj_with_mqa.weight", 20, 64), "geometry"),
        (with_a_second_layer, "head-kind"),
        (with_one_query_projection, "head-kind"),
    ],
)
def test_what_sglang_cannot_serve_is_refused(mla, spoil, code):
    spoil(mla)
    only(mla.report(), f"error[{code}]")


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (with_tensor(f"{ATTENTION}.o_proj.weight", 32, 24, dtype="F8_E4M3"), "quantized"),
        (with_tensor("fc.weight", 32, 96, dtype="F8_E4M3"), "quantized"),
        (with_tensor("input_norm.weight", 96), "norm_before_fc"),
        (with_tensor(f"{ATTENTION}.o_proj.bias", 32), "biases"),
    ],
)
def test_what_a_plan_cannot_state_is_left_to_sglang(mla, spoil, named):
    spoil(mla)
    assert named in only(mla.report(), "warning[not-checked]").message


def test_every_rank_keeps_the_whole_cache_and_a_share_of_the_heads(mla):
    one, four = (mla.plan(tp_size=ranks).memory for ranks in (1, 4))
    assert one.kv_per_token == four.kv_per_token == 2 * (20 + 4)
    whole = 8 * 100 + 2 * (2 * 24 * 64 + 24 + 20 + 4 * 32)  # d2t, both a_proj, the norms
    assert four.weights == whole + (one.weights - whole) // 4
    assert "4 attention heads" in only(mla.report(tp_size=8), "error[tp-size]").message


def test_no_window_is_promised(mla):
    mla.config |= {"sliding_window": 64, "use_sliding_window": True, "max_position_embeddings": 128}
    report = mla.report()
    assert labels(report) == ["warning[window]", "repaired[context]"]
    assert report.plan.sliding_window is None
    assert "window" not in report.findings[1].remedy


@pytest.mark.parametrize("gpu", ["8.0", "9.0", "10.0", "gfx942"])
@pytest.mark.parametrize("backend", [None, "trtllm_mla", "flashmla", "fa3", "trtllm_mha"])
def test_backends_are_neither_chosen_nor_judged(mla, tmp_path, gpu, backend):
    llama_head, llama_target = Pair.sound(tmp_path / "a"), replace(mla, root=tmp_path / "b")
    llama_target.target, llama_head.target = llama_head.target, mla.target
    flags = {"gpus": (gpu,), "attention_backend": backend, "speculative_eagle_topk": 4}
    for pair in (mla, llama_head, llama_target):
        report = pair.report(**flags, speculative_num_steps=3, speculative_num_draft_tokens=8)
        assert set(labels(report)) <= {"repaired[greedy-verify]", "repaired[tree]"}
        plan = report.plan
        assert plan.tree.topk == (4 if backend in (None, "fa3") else 1)
        assert (plan.attention_backend, plan.draft_attention_backend) == (None, None)
        assert plan.changed_backends == ()


def test_convert_writes_it_for_sglang_only(mla, tmp_path, capsys):
    mla.config |= {"rope_interleave": False, "kv_lora_rank": 512}
    mla.tensors = {f"model.{name}": tensor for name, tensor in mla.tensors.items()}
    plan = mla.plan()
    assert main(["convert", *mla.paths, "--out", str(tmp_path / "out")]) == 0
    report = check(mla.paths[0], str(tmp_path / "out"))
    assert (labels(report), report.plan.mla, report.plan.taps) == ([], plan.mla, plan.taps)
    assert not plan.mla.rope_interleave
    assert main(["convert", *mla.paths, "--out", str(tmp_path / "b"), "--to", "speculators"]) == 1
    assert "latent attention (MLA)" in capsys.readouterr().err


def test_the_commands_that_run_a_head_in_pytorch_refuse_it(mla, tmp_path):
    from sgl_eagle3.probe.subject import Subject
    from sgl_eagle3.testing import write_miniatures
    from sgl_eagle3.train.design import plan_fine_tuning

    folders = mla.write().root / "target", mla.head
    for command in (
        Subject.read,
        plan_fine_tuning,
        lambda *p: write_miniatures(*p, tmp_path / "o"),
    ):
        with pytest.raises(UserError, match="latent attention"):
            command(*folders)
