"""Configs and weight files: as people really save them, and as they break."""

import json
import os
import pickle
import struct
import zipfile

import pytest

from sgl_eagle3.check import check
from sgl_eagle3.checkpoint import canonical_name
from sgl_eagle3.checkpoint.config import MAX_CONFIG_BYTES
from sgl_eagle3.checkpoint.source import Folder
from sgl_eagle3.checkpoint.tensors import MAX_HEADER_BYTES
from sgl_eagle3.checkpoint.torch_file import MAX_PICKLE_BYTES
from sgl_eagle3.checkpoint.weights import read_chunks, read_index
from support.checkpoints import (
    KEPT,
    Pair,
    only,
    read_target_ids,
    safetensors_bytes,
    write_torch_file,
)

FORMATS = ["model.safetensors", "pytorch_model.bin"]


@pytest.mark.parametrize(
    ("stored", "canonical"),
    [
        ("midlayer.input_layernorm.weight", "layers.0.input_layernorm.weight"),
        ("model.layers.0.hidden_norm.weight", "layers.0.hidden_norm.weight"),
        ("layers.10.input_layernorm.weight", "layers.10.hidden_norm.weight"),
        ("model.aux_norm_high.weight", "fc_norm.2.weight"),
        ("module.d2t", "d2t"),
    ],
)
def test_names(stored, canonical):
    assert canonical_name(stored) == canonical


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_config_reads_the_same_however_it_was_saved(pair, encoding):
    clean = pair.report()
    text = json.dumps(pair.config | {"note": "café"}, indent="\t", ensure_ascii=False)
    (pair.head / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert pair.check() == clean


@pytest.mark.parametrize(
    ("text", "label", "words"),
    [
        ('{\n"a": 1,\n}', "config-invalid", "line "),
        ("", "config-invalid", "line 1"),
        ("[]", "config-invalid", "not an object"),
        ("[" * 100_000, "config-invalid", "nesting"),
        ('{"a":' * 50 + "1" + "}" * 50, "file-too-large", "32 levels"),
        ('{"hidden_size": "wide"}', "config-invalid", 'hidden_size is "wide"'),
        ('{"eagle_config": {"recommended": {"steps": -1}}}', "config-invalid", "recommended.steps"),
        (" " * MAX_CONFIG_BYTES + "{}", "file-too-large", "67,108,864 bytes"),
    ],
    ids=range(8),
)
def test_a_broken_config_is_explained(pair, text, label, words):
    (pair.write().head / "config.json").write_text(text)
    assert words in only(pair.check(), f"error[{label}]").message


def test_a_torch_file_gives_the_same_plan_and_token_map(pair, tmp_path):
    pickled = Pair.sound(tmp_path / "other").write("pytorch_model.bin")
    (pickled.head / "training_args.bin").write_bytes(b"not weights")
    assert pickled.check() == pair.report()
    assert read_target_ids(pair.plan(), str(pickled.head)) == KEPT


def test_files_that_torch_itself_wrote(tmp_path):
    torch = pytest.importorskip("torch")
    table = torch.arange(12, dtype=torch.int64)
    state = torch.nn.Linear(3, 2, dtype=torch.bfloat16).state_dict(keep_vars=True)
    state |= {"view": table[8:], "turned": table.view(3, 4).T}
    state["fp8"] = torch.zeros(5, dtype=torch.float8_e4m3fn)
    for protocol in (2, 4):
        torch.save(state, tmp_path / "pytorch_model.bin", pickle_protocol=protocol)
        index = read_index(Folder(tmp_path))
        assert {name: (t.dtype, t.shape, t.contiguous) for name, t in index.items()} == {
            "weight": ("BF16", (2, 3), True),
            "bias": ("BF16", (2,), True),
            "view": ("I64", (4,), True),
            "turned": ("I64", (4, 3), False),
            "fp8": ("F8_E4M3", (5,), True),
        }
        data = b"".join(read_chunks(Folder(tmp_path), index["view"]))
        assert struct.unpack("<4q", data) == (8, 9, 10, 11)


def test_a_pickle_is_never_run(pair, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    index = pickle.dumps({"fc.weight": MakesAFolder()})
    write_torch_file(pair.write(weights="").head / "pytorch_model.bin", {}, index)
    assert "fc.weight is something else" in only(pair.check(), "error[file-not-weights]").message
    assert not (tmp_path / "ran").exists()


def test_a_compressed_index_is_not_inflated_past_the_limit(pair):
    path = pair.write(weights="").head / "pytorch_model.bin"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", b"N" * (2 * MAX_PICKLE_BYTES))
    only(pair.check(), "error[file-too-large]")


def test_a_header_is_not_read_past_the_limit(pair):
    size = MAX_HEADER_BYTES + 8
    (pair.write().head / FORMATS[0]).write_bytes(struct.pack("<Q", size) + b"{}".ljust(size))
    only(pair.check(), "error[file-too-large]")


def write_shards(pair):
    names = list(pair.write(weights="").tensors)
    shards = {"a.safetensors": names[:5], "b.safetensors": names[5:]}
    for file, part in shards.items():
        (pair.head / file).write_bytes(safetensors_bytes({n: pair.tensors[n] for n in part}))
    weight_map = {name: file for file, part in shards.items() for name in part}
    (pair.head / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_shards_are_those_that_the_index_names(pair):
    write_shards(pair)
    (pair.head / "old.safetensors").write_bytes(b"left over")
    assert (pair.check().plan.fc_in, pair.check().findings) == (96, ())
    (pair.head / "b.safetensors").unlink()
    assert "b.safetensors" in only(pair.check(), "error[file-unreadable]").message


@pytest.mark.parametrize("file", ["../target/config.json", "{root}/x.safetensors", 7])
def test_an_index_cannot_point_outside_its_folder(pair, file):
    file = file.format(root=pair.root) if isinstance(file, str) else file
    index = json.dumps({"weight_map": {"fc.weight": file}})
    (pair.write().head / "model.safetensors.index.json").write_text(index)
    only(pair.check(), "error[config-invalid]")


@pytest.mark.parametrize(("file", "code"), [(FORMATS[0], "cut-short"), (FORMATS[1], "damaged")])
def test_a_download_that_was_cut_short_is_named(pair, file, code):
    os.truncate(pair.write(file).head / file, 5000)
    message = only(pair.check(), f"error[file-{code}]").message
    assert file in message
    assert "cut short" in message


def test_bytes_after_the_last_tensor_are_damage(pair):
    with open(pair.write().head / FORMATS[0], "ab") as file:
        file.write(b"abc")
    assert "3 bytes follow" in only(pair.check(), "error[file-damaged]").message


@pytest.mark.parametrize("file", FORMATS)
def test_a_git_lfs_pointer_is_named(pair, file):
    (pair.write(file).head / file).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in only(pair.check(), "error[lfs-pointer]").remedy


def test_a_pipe_is_not_waited_for(pair):
    os.mkfifo(pair.write(weights="").head / FORMATS[0])
    assert "not a regular file" in only(pair.check(), "error[file-unreadable]").message


def test_wrong_paths_are_told_apart(pair):
    target, head = pair.write().paths
    for path, words in [
        (f"{head}-typo", "there is no folder"),
        (f"{head}/config.json", "is a file, not a folder"),
        (str(pair.root), "has no config.json"),
    ]:
        assert words in only(check(target, path), "error[not-found]").message
