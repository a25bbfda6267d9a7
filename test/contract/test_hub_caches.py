"""The check shares the Hub's caches with SGLang, whose own lookup is the judge here."""

from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download
from sglang.srt.model_loader.weight_utils import _find_local_hf_snapshot_dir_unlocked

from sgl_eagle3.check import Launch, check
from sgl_eagle3.checkpoint import local_folder
from support.checkpoints import Pair
from support.local_hub import serving

pytestmark = pytest.mark.both_versions

HEAD, WEIGHTS = "owner/head", "model.safetensors"


@pytest.fixture
def pair(tmp_path):
    pair = Pair.sound(tmp_path).write()
    assert pair.check().plan  # the report that the tests compare with
    return pair


@pytest.fixture
def hub(pair, monkeypatch):
    with serving(pair.head, pair.root / "cache", monkeypatch) as server:
        yield server


def cache(pair, weights_in):
    """As a stock launch leaves it: the config in the default cache, wherever the weights go."""
    hf_hub_download(HEAD, "config.json")
    hf_hub_download(HEAD, WEIGHTS, cache_dir=pair.root / weights_in)


def found_by_sglang(download_dir):
    found = _find_local_hf_snapshot_dir_unlocked(HEAD, download_dir, ["*.safetensors"])
    return found and Path(found)


@pytest.mark.parametrize("network", ["sound", "one 503", "no ranges", "down", "offline mode"])
@pytest.mark.parametrize(
    ("weights_in", "flag"), [("cache", None), ("cache", "models"), ("models", "models")]
)
def test_cached_weights_give_a_plan_and_stay_found(
    pair, hub, monkeypatch, weights_in, flag, network
):
    cache(pair, weights_in)
    download_dir = flag and str(pair.root / flag)
    before, hub.bytes_sent = found_by_sglang(download_dir), 0
    hub.serves_ranges = network != "no ranges"
    hub.faults = {hub.requests + 1: 503} if network == "one 503" else {}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", network == "offline mode")
    if network == "down":
        hub.go_offline()

    assert check(pair.paths[0], HEAD, Launch(download_dir=download_dir)) == pair.check()
    assert before.is_relative_to(pair.root / weights_in)
    assert found_by_sglang(download_dir) == before
    assert hub.bytes_sent < 1000


def test_the_plan_is_of_the_weights_that_sglang_will_load_after_the_hub_moved_on(pair, hub):
    cache(pair, "models")
    download_dir = str(pair.root / "models")
    before = found_by_sglang(download_dir)
    hub.revisions["main"], hub.commit = Pair.sound(pair.root / "new", fc_in=48).write().head, "new"
    assert check(pair.paths[0], HEAD, Launch(download_dir=download_dir)) == pair.check()
    assert found_by_sglang(download_dir) == before


def test_commands_do_not_download_again_what_the_default_cache_holds(pair, hub):
    cache(pair, "cache")
    download_dir = str(pair.root / "models")
    before = found_by_sglang(download_dir)
    assert local_folder(HEAD, None, download_dir) == before == found_by_sglang(download_dir)


def test_weights_fetched_for_want_of_ranges_are_found_by_sglang(pair, hub):
    hub.serves_ranges, download_dir = False, str(pair.root / "models")
    assert check(pair.paths[0], HEAD, Launch(download_dir=download_dir)) == pair.check()
    assert found_by_sglang(download_dir).is_relative_to(download_dir)


def test_a_download_dir_that_holds_everything_is_enough_offline(pair, hub, monkeypatch):
    download_dir = str(pair.root / "models")
    for file in ("config.json", WEIGHTS):
        hf_hub_download(HEAD, file, cache_dir=download_dir)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert check(pair.paths[0], HEAD, Launch(download_dir=download_dir)) == pair.check()
    assert local_folder(HEAD, None, download_dir) == found_by_sglang(download_dir)


def test_offline_commands_get_one_folder_from_what_a_stock_launch_cached(pair, hub, monkeypatch):
    cache(pair, "models")
    download_dir = str(pair.root / "models")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    folder = local_folder(HEAD, None, download_dir)
    assert folder == found_by_sglang(download_dir)
    assert check(pair.paths[0], str(folder)) == pair.check()
