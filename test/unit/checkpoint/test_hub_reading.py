"""Heads named by a Hugging Face id, through the real client and a hub on loopback."""

import filecmp

import pytest
from huggingface_hub import constants

from sgl_eagle3.check import Launch, check
from sgl_eagle3.checkpoint import local_folder
from sgl_eagle3.checkpoint.faults import CheckpointError
from sgl_eagle3.servers.flags import local_head, local_target
from support.checkpoints import Pair, Tensor, labels, only
from support.local_hub import TOKEN, serving

HEAD = "owner/head"
DRAFT_REVISION = "--speculative-draft-model-revision"


@pytest.fixture
def hub(pair, monkeypatch):
    with serving(pair.head, pair.root / "cache", monkeypatch) as server:
        yield server


def remote(pair, name=HEAD, **flags):
    return check(pair.paths[0], name, Launch(**flags))


@pytest.mark.parametrize("lists_files", [True, False])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_only_the_index_and_the_token_map_are_fetched(pair, hub, file, lists_files):
    hub.lists_files = lists_files
    pair.tensors = {"embed_tokens.weight": Tensor((1000, 4000))} | pair.tensors
    pair.write(file)
    assert remote(pair) == pair.check()
    assert remote(pair).plan.token_map == "d2t"
    assert hub.bytes_sent < 1_000_000  # of 8 MB


def test_the_revision_is_honoured(pair, hub):
    hub.revisions["wide"] = Pair.sound(pair.root / "wide", fc_in=48).write().head
    assert labels(remote(pair.write())) == []
    only(remote(pair, speculative_draft_model_revision="wide"), "error[fc-width]")
    report = remote(pair, speculative_draft_model_revision="v9")
    assert "no revision v9" in only(report, "error[not-found]").message


def test_a_missing_repository_is_named(pair, hub):
    report = remote(pair.write(), "owner/typo")
    assert "neither a folder nor a repository" in only(report, "error[not-found]").message


def test_a_gated_repository_opens_to_its_token(pair, hub, monkeypatch):
    hub.gated = True
    assert "HF_TOKEN" in only(remote(pair.write()), "error[hub-gated]").remedy
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert remote(pair) == pair.check()


def test_offline_mode_reads_only_the_cache(pair, hub, monkeypatch):
    pair.write()
    for fill_cache in (lambda: None, lambda: remote(pair), lambda: local_folder(HEAD)):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "HF_HUB_OFFLINE" in only(remote(pair), "warning[hub-unreachable]").message
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        fill_cache()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert remote(pair) == pair.check()
    assert (local_folder(HEAD) / "model.safetensors").is_file()


@pytest.mark.parametrize("lists_files", [True, False])
def test_a_whole_model_is_downloaded_without_its_spare_formats(pair, hub, lists_files):
    hub.lists_files = lists_files
    pair.write().write("pytorch_model.bin")
    for file in ("tokenizer.json", "merges.txt", "modeling.py"):
        (pair.head / file).write_text(file)
    folder = local_folder(HEAD)
    names = {"config.json", "model.safetensors", "tokenizer.json", "merges.txt"}
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        name: (pair.head / name).read_bytes() for name in names
    }


def test_a_mirror_may_list_small_files_that_it_withholds(pair, hub):
    pair.write()
    for file in ("tokenizer.json", "trainer_state.json"):
        (pair.head / file).write_text("{}")
    hub.withheld = {"trainer_state.json"}
    names = {path.name for path in local_folder(HEAD).iterdir()}
    assert names == {"config.json", "model.safetensors", "tokenizer.json"}


def test_withheld_weights_are_not_a_missing_repository(pair, hub):
    pair.write()
    hub.withheld = {"model.safetensors"}
    with pytest.raises(CheckpointError, match=r"does not serve model\.safetensors of owner/head"):
        local_folder(HEAD)


def test_commands_download_what_the_launch_flags_name_to_where_they_say(pair, hub):
    pair.write()
    hub.revisions["wide"] = Pair.sound(pair.root / "wide", fc_in=48).write().head
    flags = ["--tp", "2", "--download-dir", str(pair.root / "models")]
    for local, revision in ((local_target, "--revision"), (local_head, DRAFT_REVISION)):
        for asked in ("--revision", DRAFT_REVISION):
            folder = local(HEAD, [*flags, f"{asked}=wide"])
            source = hub.revisions["wide" if asked == revision else "main"]
            assert folder.is_relative_to(pair.root / "models")
            assert filecmp.cmp(folder / "model.safetensors", source / "model.safetensors")
