"""Which of a head's recommendations applies, and where a chain takes a tree's place."""

import json

import pytest

from sgl_eagle3.check import Tree
from sgl_eagle3.cli.demo import HEAD

BUNDLED = json.loads((HEAD / "config.json").read_text())["eagle_config"]
BOTH = {key: value for key, value in BUNDLED.items() if key.startswith("recommended")}
OLDER = {"recommended": BOTH["recommended_largest"], "recommended_window": 512}
CHAIN, TREE = Tree(3, 1, 4), Tree(3, 4, 8)
GOVERNED, TRITON = {"eagle3_governor": "on"}, {"attention_backend": "triton"}


@pytest.mark.parametrize(
    ("config", "flags", "tree"),
    [
        (BOTH, {}, CHAIN),
        (BOTH, TRITON, CHAIN),
        (BOTH, GOVERNED, CHAIN),
        (BOTH, GOVERNED | {"takes_recommended_window": False}, CHAIN),
        (BOTH, GOVERNED | TRITON, TREE),
        (BOTH, {"device": "cpu"}, TREE),
        (BOTH, {"device": "cpu", "eagle3_governor": "off"}, CHAIN),
        (BOTH, {"device": "cpu", "enable_lora": True}, CHAIN),
        (OLDER, {}, CHAIN),
        (OLDER, TRITON, TREE),
        (OLDER, {"takes_recommended_window": False}, TREE),
    ],
)
def test_on_hopper_no_default_needs_a_finding(pair, config, flags, tree):
    pair.with_head_dim(64).config["eagle_config"] = config
    report = pair.report(gpus=("9.0",), **flags)
    assert (report.plan.tree, report.findings, report.passes_strictly) == (tree, (), True)
    assert report.plan.window == (512 if flags.get("takes_recommended_window", True) else None)


def test_a_tree_stays_if_it_is_asked_for_or_a_chain_has_no_window_either(pair):
    pair.with_head_dim(64).config["eagle_config"] = OLDER
    asked = {"speculative_eagle_topk": 4, "attention_backend": "fa3"}
    for report in (pair.report(gpus=("9.0",), **asked | GOVERNED), pair.report(gpus=("8.0",))):
        assert report.plan.tree == TREE and report.findings[-1].code == "window-unused"


def test_sglangs_own_default_gives_way_with_a_finding(pair):
    pair.target |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    report = pair.with_head_dim(64).report(gpus=("9.0",), **GOVERNED)
    assert (report.plan.tree, [each.code for each in report.findings]) == (Tree(5, 1, 6), ["tree"])
