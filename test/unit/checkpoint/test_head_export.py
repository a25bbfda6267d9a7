"""Writing heads: `sglang_config`, `write_head` and `sgl-eagle3 convert`."""

import json
from dataclasses import replace

import pytest

from sgl_eagle3.check import Plan, Tree, check
from sgl_eagle3.checkpoint import required_tensors
from sgl_eagle3.checkpoint.export import sglang_config, stock_gaps, write_head
from sgl_eagle3.checkpoint.head import map_tensors
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.tensors import TensorBytes
from sgl_eagle3.checkpoint.weights import read_chunks, read_index
from sgl_eagle3.cli.main import main
from sgl_eagle3.errors import UserError
from support.checkpoints import IDS, KEPT, Pair, Tensor, labels, layer, read_target_ids

PLAN = Plan(
    hidden_size=32,
    intermediate_size=48,
    heads=4,
    kv_heads=2,
    head_dim=16,
    vocab_size=1000,
    draft_vocab_size=100,
    token_map="d2t",
    target_hidden_size=32,
    target_layers=12,
    taps=(1, 5, 10),
    max_positions=512,
)


def zeros(plan):
    tensors = {
        name: TensorBytes("BF16", shape, lambda shape=shape: [Tensor(shape).content("\0")])
        for name, shape in required_tensors(plan).items()
    }
    return tensors | (map_tensors(KEPT, 1000) if plan.token_map == "d2t" else {})


def contents(folder):
    source = Folder(folder)
    return {name: b"".join(read_chunks(source, t)) for name, t in read_index(source).items()}


def convert(pair, *flags):
    return main(["convert", *pair.paths, "--out", str(pair.root / "out"), *flags])


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"taps": (0, 3, 7, 12), "layers": 3, "recommended": Tree(4, 2, 6)},
        {"recommended": Tree(3, 1, 4), "recommended_largest": Tree(3, 4, 8)},
        {"taps": ()},
        {"switches": ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")},
        {"switches": ("qk_norm",), "qkv_bias": True, "mlp_bias": True, "sliding_window": 9},
        {"fc_bias": True, "o_bias": True, "embedding": "head", "rms_norm_eps": 1e-3},
        {"hidden_size": 24, "embedding": "head"},
        {"lm_head": "target", "draft_vocab_size": 1000, "token_map": "none"},
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ],
    ids=lambda changes: "-".join(changes),
)
def test_a_written_head_reads_back_as_its_plan_with_no_finding(pair, changes):
    plan, out = replace(PLAN, **changes), pair.root / "out"
    write_head(plan, zeros(plan), out)
    report = check(pair.write().paths[0], str(out))
    assert report.findings == ()
    assert replace(report.plan, tree=None, memory=None, unused_tensors=()) == plan


def test_the_config_gives_stock_sglang_the_same_taps():
    config = sglang_config(replace(PLAN, lm_head="target"))
    assert config["eagle_config"][IDS] == [0, 4, 9]
    assert config["draft_vocab_size"] is None


def test_torch_tensors_load_back_through_the_safetensors_library(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    tensors = {name: torch.randn(shape) for name, shape in required_tensors(PLAN).items()}
    tensors["fc.weight"] = torch.randn(96, 32, requires_grad=True).bfloat16().T
    tensors |= {"d2t": torch.arange(200)[100:], "t2d": torch.arange(1000) % 3 == 0}
    write_head(PLAN, tensors, tmp_path / "out")
    torch.testing.assert_close(
        load_file(tmp_path / "out/model.safetensors"), tensors, rtol=0, atol=0
    )


def test_tensors_must_fit_the_plan(tmp_path):
    with pytest.raises(ValueError, match=r"fc.weight is \(32, 96\), should be \(32, 64\)"):
        write_head(replace(PLAN, taps=(1, 2)), zeros(PLAN), tmp_path / "out")


def test_a_failed_write_changes_nothing(tmp_path):
    def disk_full():
        raise OSError(28, "No space left on device")

    broken = zeros(PLAN) | {"norm.weight": TensorBytes("BF16", (32,), disk_full)}
    with pytest.raises(UserError, match="No space left"):
        write_head(PLAN, broken, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "notes").write_text("mine")
    write_head(PLAN, zeros(PLAN), tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert set(before) == {"config.json", "model.safetensors", "notes"}
    with pytest.raises(UserError):
        write_head(PLAN, broken, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_convert_writes_the_repairs_and_keeps_the_weights(pair):
    pair.config |= {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 12}
    pair.drop("d2t", "head_dim")
    pair.tensors["stray"] = Tensor((1,))
    assert convert(pair.write("pytorch_model.bin")) == 0
    out = pair.root / "out"
    report = check(pair.paths[0], str(out))
    assert (report.findings, read_target_ids(report.plan, str(out))) == ((), KEPT)
    written = contents(out)
    del written["d2t"], pair.tensors["stray"]
    assert written == {
        name.replace("midlayer", "layers.0"): tensor.content(name)
        for name, tensor in pair.tensors.items()
    }


def test_convert_to_speculators_keeps_the_plan(pair):
    pair.tensors |= layer("layers.1", 32, 32)
    pair.config |= {"eagle_config": {IDS: [0, 4, 9]}, "norm_before_residual": True}
    plan = pair.plan()
    assert convert(pair, "--to", "speculators") == 0
    out = pair.root / "out"
    assert json.loads((out / "config.json").read_text())[IDS] == [1, 5, 10]
    assert "layers.1.input_layernorm.weight" in contents(out)
    report = check(pair.paths[0], str(out))
    assert labels(report) == ["repaired[dialect]"]
    assert replace(report.plan, dialect=plan.dialect, recommended=None) == plan


@pytest.mark.parametrize(
    ("claims", "to", "words"),
    [
        ({"norm_before_residual": True}, "sglang", "it has norm_before_residual"),
        ({"eagle_config": {IDS: [1, 5, 11]}}, "sglang", "a tap after the target's last layer"),
        ({"eagle_config": {IDS: [1, 5, 99]}}, "sglang", "error[tap-range]"),
        ({}, "speculators", "it has a bias on fc"),
    ],
)
def test_convert_refuses_what_the_engine_cannot_express(pair, capsys, claims, to, words):
    pair.config |= claims
    if to == "speculators":
        pair.tensors["fc.bias"] = Tensor((32,))
    assert convert(pair.write(), "--to", to) == 1
    assert words in capsys.readouterr().err
    assert not (pair.root / "out").exists()


def test_convert_drops_an_embedding_only_when_told_to(pair, capsys):
    pair.as_speculators()
    pair.tensors["embed_tokens.weight"] = Tensor((1000, 32))
    assert convert(pair.write()) == 1
    assert "add --target-embedding" in capsys.readouterr().err
    assert convert(pair, "--target-embedding") == 0
    assert "embed_tokens.weight" not in contents(pair.root / "out")


@pytest.mark.parametrize("out", ["head", "head/fixed", "target/fixed", "link/fixed", "other"])
def test_convert_never_writes_over_anything(pair, out):
    Pair.sound(pair.root / "other").write()
    (pair.root / "link").symlink_to(pair.write().head)
    before = {path: path.stat().st_mtime_ns for path in pair.root.rglob("*")}
    assert main(["convert", *pair.paths, "--out", str(pair.root / out)]) == 1
    assert {path: path.stat().st_mtime_ns for path in pair.root.rglob("*")} == before


def test_a_width_that_the_heads_do_not_divide_needs_the_plugin():
    assert stock_gaps(PLAN) == []
    assert stock_gaps(replace(PLAN, heads=6)) == [
        "a width that its number of heads does not divide"
    ]


@pytest.mark.slow
def test_the_speculators_package_loads_a_converted_head(pair):
    eagle3 = pytest.importorskip("speculators.models.eagle3")
    import torch
    from safetensors.torch import load_file
    from transformers import LlamaConfig, LlamaForCausalLM

    pair.tensors |= layer("layers.1", 32, 32)
    pair.write()
    sizes = {key: pair.target[key] for key in ("hidden_size", "num_hidden_layers", "vocab_size")}
    config = LlamaConfig(**sizes, intermediate_size=32, num_attention_heads=4)
    LlamaForCausalLM(config).bfloat16().save_pretrained(pair.paths[0])
    assert convert(pair, "--to", "speculators") == 0
    model = eagle3.Eagle3DraftModel.from_pretrained(pair.root / "out")
    written, loaded = load_file(pair.root / "out/model.safetensors"), model.state_dict()
    assert model.target_layer_ids == [2, 6, 9]
    assert [name for name in written if not torch.equal(written[name], loaded[name])] == []
