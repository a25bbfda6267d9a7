"""The kind of draft, what is left to SGLang, the tree, and the report as a whole."""

import json
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

import sgl_eagle3
from sgl_eagle3.check import Launch, Report, Tree, check, verdict
from support.checkpoints import Tensor, labels, layer, only


def as_eagle1(pair, hidden=32):
    pair.config["architectures"] = ["LlamaForCausalLM"]
    pair.tensors = layer("layers.0", hidden, hidden) | {"fc.weight": Tensor((hidden, 2 * hidden))}


@pytest.mark.parametrize("algorithm", ["EAGLE", "nextn"])
def test_an_eagle3_head_launched_as_eagle_is_switched(pair, algorithm):
    report = pair.report(speculative_algorithm=algorithm)
    only(report, "repaired[algorithm]")
    assert report.plan.algorithm == "EAGLE3"


def test_an_eagle1_head_is_named_with_its_flag(pair):
    as_eagle1(pair)
    assert only(pair.report(), "error[head-kind]").remedy.endswith("--speculative-algorithm EAGLE")
    assert pair.report(speculative_algorithm="EAGLE") == Report()


def test_an_eagle1_head_of_another_target_gets_no_flag(pair):
    as_eagle1(pair, hidden=64)
    finding = only(pair.report(), "error[head-kind]")
    assert "64 wide; the target is 32" in finding.message
    assert "--speculative-algorithm" not in finding.remedy
    as_eagle1(pair)
    pair.target["vocab_size"] = 2000
    assert "1000 tokens; the target has 2000" in only(pair.report(), "error[head-kind]").message


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        ({"architectures": ["DFlashDraftModel"]}, "--speculative-algorithm DFLASH"),
        ({"markov_rank": 8}, "--speculative-algorithm DSPARK"),
        ({"speculators_model_type": "peagle"}, "P-EAGLE"),
    ],
)
def test_other_drafters_are_named(pair, claims, words):
    pair.config |= claims
    assert words in only(pair.report(), "error[head-kind]").render()


def test_a_whole_model_is_named(pair):
    pair.config = pair.target
    pair.tensors = layer("model.layers.0", 32, 32) | {"model.embed_tokens.weight": Tensor((9, 32))}
    assert "STANDALONE" in only(pair.report(), "error[head-kind]").remedy


def test_swapped_arguments_are_noticed(pair):
    only(check(*reversed(pair.write().paths)), "error[target-is-a-head]")


def test_eagle3_needs_a_head_but_eagle_may_find_one_in_the_target(pair):
    target, _ = pair.write().paths
    only(check(target, None), "error[no-head]")
    assert check(target, None, Launch(speculative_algorithm="EAGLE")) == Report()


def test_other_algorithms_are_not_our_business():
    assert check("/absent", "/absent", Launch(speculative_algorithm="NGRAM")) == Report()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda pair: pair.target.update(architectures=["NovelForCausalLM"]),
        lambda pair: pair.config.update(partial_rotary_factor=0.5),
        lambda pair: pair.config.update(eagle_config={"use_last_layernorm": False}),
        lambda pair: setattr(pair, "tensors", {"layers.0.kv_a_proj_with_mqa": Tensor((1,))}),
        lambda pair: pair.tensors.update({"midlayer.self_attn.qkv_proj.weight": Tensor((1,))}),
        lambda pair: pair.tensors.update({"model.layers.12.eh_proj.weight": Tensor((1,))}),
    ],
    ids=["family", "partial-rope", "other-norms", "mtp-with-mla", "fused", "mtp"],
)
def test_what_cannot_be_judged_passes_with_a_warning(pair, spoil):
    spoil(pair)
    report = pair.report()
    only(report, "warning[not-checked]")
    assert (report.verdict, report.plan) == ("ok", None)


def test_dummy_weights_and_remote_stores_pass_with_a_warning(pair):
    only(pair.write(weights="").check(load_format="dummy"), "warning[not-checked]")
    only(check(pair.paths[0], "s3://bucket/head"), "warning[not-checked]")


@pytest.mark.parametrize(
    "flags",
    [
        {"elastic_ep_backend": "mooncake"},
        {"enable_multi_layer_eagle": True},
        {"decrypted_draft_config_file": "config.json"},
    ],
)
def test_where_our_worker_cannot_run_nothing_is_drafted(pair, flags):
    report = pair.report(**flags)
    assert "SGL_EAGLE3=0" in only(report, "error[not-exact]").remedy
    assert report.plan is None
    pair.config["max_position_embeddings"] = 64  # SGLang alone would fail on it, but never sees it
    assert labels(pair.report(**flags)) == ["repaired[context]", "error[not-exact]"]
    pair.target["hidden_size"] = 64
    assert "error[fc-width]" in labels(pair.report(**flags))


def test_an_unreadable_draft_does_not_stop_an_eagle_launch(pair):
    only(pair.write(weights="").check(speculative_algorithm="EAGLE"), "warning[weights-missing]")


def test_a_fault_in_the_check_does_not_stop_the_launch(pair, monkeypatch):
    monkeypatch.setattr(verdict, "make_plan", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in only(pair.report(), "warning[check-failed]").message


def test_all_faults_are_reported_at_once(pair):
    pair.target |= {"hidden_size": 64, "vocab_size": 2000}
    assert labels(pair.report(tp_size=3)) == [
        "error[fc-width]",
        "error[tp-size]",
        "error[vocabulary]",
        "error[embedding-missing]",
    ]


@pytest.mark.parametrize(
    ("given", "tree", "expected"),
    [
        ((None, None, None), Tree(4, 2, 6), []),
        ((2, 1, 3), Tree(2, 1, 3), []),
        ((None, 1, None), Tree(4, 1, 5), ["repaired[tree]"]),
        ((2, None, None), Tree(2, 2, 6), ["repaired[tree]"]),
        ((2, 2, 30), Tree(2, 2, 7), ["repaired[tree]"]),
        ((0, 1, 1), Tree(0, 1, 1), []),
        ((0, None, None), Tree(0, 1, 1), ["repaired[tree]"]),
        ((0, 8, 4), Tree(0, 1, 1), ["repaired[tree]"]),
        ((None, None, 1), Tree(0, 1, 1), ["repaired[tree]"]),
        ((3, 4, 1), Tree(0, 1, 1), ["repaired[tree]"]),
        ((3, 1, 1), Tree(3, 1, 4), []),  # SGLang's own correction, which it logs
    ],
)
def test_flags_come_before_the_heads_recommendation(pair, given, tree, expected):
    pair.config["eagle_config"] = {"recommended": {"steps": 4, "topk": 2, "draft_tokens": 6}}
    steps, topk, tokens = given
    report = pair.report(
        speculative_num_steps=steps,
        speculative_eagle_topk=topk,
        speculative_num_draft_tokens=tokens,
    )
    assert (report.plan.tree, labels(report)) == (tree, expected)
    assert report.plan.recommended == Tree(4, 2, 6)


def test_a_default_tree_gives_way_to_a_backend_that_verifies_only_chains(pair):
    pair.target["architectures"] = ["LlamaForCausalLM"]
    assert pair.plan().tree == Tree(5, 4, 8)
    plan = pair.plan(attention_backend="trtllm_mha")
    assert (plan.tree, plan.attention_backend) == (Tree(5, 1, 6), "trtllm_mha")


@pytest.mark.parametrize(
    ("family", "flags", "topk"),
    [
        ("llama", {"device": "cpu"}, 2),
        ("llama", {"device": "cpu", "page_size": 16}, 1),
        ("gpt_oss", {"gpus": ("9.0",)}, 1),
        ("gpt_oss", {"gpus": ("9.0",), "corrects_tree_window": True}, 2),
    ],
)
def test_a_recommended_tree_is_used_only_where_it_runs_and_is_exact(pair, family, flags, topk):
    pair.target["model_type"] = family
    pair.config["eagle_config"] = {"recommended": {"steps": 4, "topk": 2, "draft_tokens": 6}}
    assert pair.plan(**flags).tree.topk == topk


def test_speculators_recommends_a_depth(pair):
    pair.as_speculators(speculators_config={"proposal_methods": [{"speculative_tokens": 5}]})
    assert pair.plan().tree == Tree(5, 1, 6)


@pytest.mark.parametrize(
    "flag", ["speculative_use_rejection_sampling", "enable_unified_memory", "enable_hisparse"]
)
def test_a_given_tree_becomes_a_chain_where_sglang_takes_only_those(pair, flag):
    pair.target["model_type"] = "qwen3_next"
    report = pair.report(
        speculative_num_steps=4,
        speculative_eagle_topk=2,
        speculative_num_draft_tokens=6,
        **{flag: True},
    )
    assert report.plan.tree == Tree(4, 1, 5) and "repaired[tree]" in labels(report)


def test_rejection_sampling_with_a_reduced_vocabulary_gets_a_warning(pair):
    only(pair.report(speculative_use_rejection_sampling=True), "warning[rejection-sampling]")


def test_a_report_survives_pickling_and_is_json(pair):
    report = pair.report(context_length=999, gpus=("9.0",))
    assert pickle.loads(pickle.dumps(report)) == report
    data = report.to_json()
    assert json.loads(json.dumps(data)) == data
    assert (data["verdict"], data["findings"][0]["code"]) == ("repaired", "context")
    expected = {"fc_in": 96, "taps": [2, 6, 9], "switches": [], "draft_attention_backend": "fa3"}
    assert expected.items() <= data["plan"].items()


def test_a_launch_is_read_from_any_version_of_server_args():
    server_args = SimpleNamespace(tp_size=4, page_size=None, dtype=None, port=1)
    assert Launch.from_server_args(server_args, gpus=("9.0",)) == Launch(tp_size=4, gpus=("9.0",))


def test_text_from_a_checkpoint_cannot_steer_a_terminal_or_forge_a_line(pair):
    pair.tensors["\x1b[2J\nerror[forged]: \u202e" + "x" * 5000] = Tensor((1,))
    lines = only(pair.report(), "warning[tensor-unused]").render().splitlines()
    assert lines[1].startswith(r"  \x1b[2J\nerror[forged]: \u202exxx")
    assert len(lines) == 3
    assert len(lines[1]) < 250


def test_every_finding_code_is_documented():
    package = Path(sgl_eagle3.__file__).parent
    paths = [*package.glob("check*/*.py"), *package.glob("launch/*.py")]
    source = "".join(path.read_text() for path in paths)
    codes = re.findall(
        r'(?:found\.(?:error|repaired|warning)|CheckpointError|Finding)\(\s*"([a-z-]+)"',
        source,
    )
    page = (Path(__file__).parents[3] / "docs" / "reference.md").read_text()
    first_cells = "".join(re.findall(r"(?m)^\| (.*?) \|", page))
    assert len(set(codes)) > 30
    assert {code for code in codes if f"`{code}`" not in first_cells} == set()
