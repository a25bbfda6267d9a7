"""Given answers, Parquet files and Hub datasets."""

import json

import pyarrow
import pytest
from huggingface_hub import constants
from pyarrow import parquet

from sgl_eagle3.errors import UserError
from sgl_eagle3.prompts import BadRow, formats, hub_dataset, read_prompts, scan_prompts
from support.local_hub import DROPPED, serving

ASKED, ANSWERED = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "7"}


def write_parquet(path, rows):
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASKED, ANSWERED]},
        {"messages": [ASKED, ANSWERED, {"role": "assistant", "content": None}, ASKED]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "7"}]},
        {"instruction": "Q", "input": "", "output": "7"},
        {"instruction": "Q", "Response": "7"},
        {"question": "Q", "answer": 7},
        {"prompt": [ASKED], "completion": [ANSWERED]},
    ],
)
def test_answers_are_kept_only_on_request(tmp_path, row):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert read_prompts(tmp_path / "rows.jsonl") == [[ASKED]]
    assert read_prompts(tmp_path / "rows.jsonl", whole=True) == [[ASKED, ANSWERED]]


def test_parquet_rows_are_read_and_bad_ones_numbered(tmp_path):
    rows = [{"messages": [ASKED], "image": b"\xff"}, {"messages": [ANSWERED], "image": b""}]
    found = scan_prompts(write_parquet(tmp_path / "rows.parquet", rows))
    assert found.conversations == [[ASKED]]
    assert found.bad_rows == [BadRow(2, "no message from the user")]


def test_a_cut_or_oversized_parquet_file_is_refused(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "rows.parquet", [{"prompt": "Q" * 100}] * 100)
    monkeypatch.setattr(formats, "MAX_BYTES", 5000)
    with pytest.raises(UserError, match="unpacks to over"):
        read_prompts(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="as Parquet"):
        read_prompts(path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tmp_path / "dataset"
    folder.mkdir()
    for name in ("train-0", "train-1", "test-0"):
        write_parquet(folder / "data" / f"{name}.parquet", [{"prompt": name}])
    (folder / "train.jsonl").write_text('{"prompt": "the same rows again"}')
    (folder / "chats.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    with serving(folder, tmp_path / "cache", monkeypatch) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "prompts"),
    [("owner/chats", ["train-0", "train-1"]), ("owner/chats:test", ["test-0"])],
)
def test_a_hub_dataset_gives_its_training_split_or_the_part_asked_for(hub, name, prompts):
    assert [turns[0]["content"] for turns in read_prompts(name)] == prompts


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("owner/typo", "the Hub gives no such dataset"),
        ("owner/chats:valid", "data/test-0.parquet"),
        ("owner/typo.jsonl", "No such file"),
    ],
)
def test_a_wrong_name_is_explained(hub, name, cause):
    with pytest.raises(UserError, match=cause):
        read_prompts(name)


def test_an_oversized_dataset_is_refused_before_any_download(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_dataset, "MAX_BYTES", 100)
    with pytest.raises(UserError, match="owner/chats:PART"):
        read_prompts("owner/chats")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("fault", [429, DROPPED])
def test_one_failed_request_does_not_lose_a_dataset(hub, fault):
    hub.faults = {0: fault, 2: fault}
    assert len(read_prompts("owner/chats")) == 2


@pytest.mark.parametrize("offline_mode", [True, False])
def test_without_the_hub_a_dataset_comes_from_the_cache(hub, monkeypatch, caplog, offline_mode):
    online = read_prompts("owner/chats")
    hub.go_offline()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline_mode)
    assert read_prompts("owner/chats") == online
    assert "only what is cached: data/train-0.parquet, data/train-1.parquet" in caplog.text
    for uncached in ("owner/chats:test", "owner/others"):
        with pytest.raises(UserError, match="HF_HUB_OFFLINE" if offline_mode else "cannot fetch"):
            read_prompts(uncached)
