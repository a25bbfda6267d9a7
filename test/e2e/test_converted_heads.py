"""Untidy heads are served as they are, and stock SGLang serves what `convert` makes of them."""

import pytest
import torch

from sgl_eagle3.cli.main import main
from support import dialects, eagle, tiny
from support.eagle import EAGER, flags

STOCK = {"SGL_EAGLE3": "0"}
NO_WARM_UP = "--skip-server-warmup"


def assert_stock_serves_it_converted(launch, head, folder, capsys, *options):
    out = folder.with_name("converted")
    assert main(["convert", str(head.target.folder), str(folder), "--out", str(out), *options]) == 0
    advised = capsys.readouterr().out.partition("launch it with")[2].split()
    with launch(*flags(head.target, folder, graphs=EAGER), NO_WARM_UP) as server:
        eagle.assert_drafts_as(head, server)
    with launch(*flags(head.target, out, graphs=EAGER), NO_WARM_UP, *advised, env=STOCK) as server:
        assert "eagle3" not in server.info()["internal_states"][0]
        eagle.assert_drafts_as(head, server)


@pytest.mark.slow
def test_stock_serves_a_broken_head_once_converted(launch, head_of, tmp_path, capsys):
    def break_config(config):
        return tiny.without(config, "target_hidden_size", "eagle_config", "head_dim") | {
            "architectures": ["LlamaForCausalLM"],
            "num_hidden_layers": tiny.LAYERS,
            "tie_word_embeddings": True,
            "max_position_embeddings": 16,
        }

    def break_map(tensors):
        return tensors | {"d2t": torch.arange(len(tensors["d2t"]))}

    head = head_of("llama", hidden_size=48, embedding="head", sliding_window=6)
    broken = tiny.edited_copy(head.folder, tmp_path / "head", break_config, break_map)
    assert_stock_serves_it_converted(launch, head, broken, capsys)


def test_stock_serves_a_speculators_head_once_converted(launch, target, head_of, tmp_path, capsys):
    switches = ("fc_norm", "norm_output")
    head = head_of("llama", layers=2, taps=(0, 3, 6, 7), rope_theta=50.0, switches=switches)
    original = dialects.Original(head.folder, head.plan, str(target.folder), head.embedding)
    dialects.speculators(original, tmp_path / "head")
    assert_stock_serves_it_converted(launch, head, tmp_path / "head", capsys, "--target-embedding")


def test_a_float16_head_with_stray_tensors_serves_a_float32_target(launch, target, head, tmp_path):
    # SGLang's loader matches parts of names, so it would take some of these for the head's own.
    names = ("old_d2t", "ema.layers.0.self_attn.q_proj.weight", "layers.5.step", "optimizer.step")

    def declare(config):
        return config | {"dtype": "float16", "torch_dtype": "float16"}

    def store(tensors):
        return dialects.as_float16(tensors) | {name: torch.arange(3) for name in names}

    untidy = tiny.edited_copy(head.folder, tmp_path / "head", declare, store)
    with launch(*flags(target, untidy, graphs=("--cuda-graph-bs-decode", 1)), NO_WARM_UP) as server:
        status = eagle.status(server)
        assert eagle.codes(server) == ["tensor-unused"]
        eagle.assert_drafts_as(head, server)
    assert (status["mode"], status["plan"]["dtype"]) == ("graph", "float32")
    assert [name for name in names if name not in status["findings"][0]["message"]] == []
