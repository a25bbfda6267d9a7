"""Heads and targets that travel over HTTP, to and from a server that shares no folder."""

import contextlib
import http.client
import os
import shutil
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.errors import UserError
from sgl_eagle3.findings import Refusal
from sgl_eagle3.model.drafter import TargetWeights
from sgl_eagle3.servers.connection import AdminClient
from sgl_eagle3.servers.files import deliver, fetch_head, fetch_target
from sgl_eagle3.teacher.chat import Chat
from sgl_eagle3.train.design import plan_fine_tuning
from support import dialects, eagle, tiny
from support.eagle import ADMIN, assert_drafts_as, flags
from support.operating import until

pytestmark = [pytest.mark.slow, pytest.mark.both_versions_when_slow]
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def server(launch, target, head, tmp_path_factory):
    root = tmp_path_factory.mktemp("server")
    folder = tiny.edited_copy(head.folder, root / "head")
    (folder / "notes.txt").write_text("not a part of the head")
    with launch(*flags(target, folder), "--eagle3-record", root / "traffic", *ADMIN) as running:
        yield running


@pytest.fixture
def admin(server):
    with contextlib.closing(AdminClient(server.url, ADMIN[1])) as client:
        yield client


@pytest.fixture
def stored(server):
    """Counts the server's files without a name under TMPDIR, of which a kill leaves nothing."""

    def unnamed():
        parent, files = psutil.Process(server.process.pid), set()
        for process in [parent, *parent.children(recursive=True)]:
            for link in Path(f"/proc/{process.pid}/fd").glob("*"):
                with contextlib.suppress(FileNotFoundError):
                    stat = link.stat()
                    if os.readlink(link).startswith(tempfile.gettempdir()) and not stat.st_nlink:
                        files.add((stat.st_ino, stat.st_mode & 0o077))
        return files

    def count():
        files = unnamed() - before
        assert not any(access for _, access in files)
        return len(files)

    before = unnamed()
    return count


def fetched(admin, tmp_path):
    fetch_head(admin, folder := Path(tempfile.mkdtemp(dir=tmp_path)))
    return identify(folder).id


def test_what_is_fetched_suffices_to_learn_and_holds_nothing_else(admin, target, head, tmp_path):
    fetch_head(admin, tmp_path / "head")
    fetch_target(admin, tmp_path / "target")
    assert sorted(os.listdir(tmp_path / "head")) == ["config.json", WEIGHTS]
    assert identify(tmp_path / "head").id == identify(head.folder).id
    assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
    plan = plan_fine_tuning(tmp_path / "target", tmp_path / "head")
    assert plan == plan_fine_tuning(target.folder, head.folder)
    assert len(load_file(tmp_path / "target" / WEIGHTS)) == 2
    weights, chat = TargetWeights.load(tmp_path / "target"), [{"role": "user", "content": "Hi"}]
    assert torch.equal(weights.embedding, target.model.get_input_embeddings().weight)
    assert torch.equal(weights.lm_head, target.model.get_output_embeddings().weight)
    assert Chat(tmp_path / "target").prompt(chat) == Chat(target.folder).prompt(chat)
    for name in ("notes.txt", "../head/config.json"):
        with pytest.raises(Refusal, match="not among the files"):
            admin.act("files", of="head", name=name)


def test_a_delivered_head_is_kept_while_it_can_serve(
    server, admin, stored, target, head_of, tmp_path
):
    other, embedding = head_of("llama", updates=60), target.model.get_input_embeddings().weight
    original = dialects.Original(other.folder, other.plan, str(target.folder), embedding.detach())
    ids = [fetched(admin, tmp_path)]
    for write in dialects.WRITERS[:-1]:  # DeepSpec's has five taps
        write(original, folder := tmp_path / write.__name__)
        reply = deliver(admin, folder, replaces=ids[-1])
        ids.append(identify(folder).id)
        shutil.rmtree(folder)
        assert reply["head"]["id"] == ids[-1] == fetched(admin, tmp_path)
        assert reply["head"]["path"] is None
    with pytest.raises(Refusal, match="no longer"):
        deliver(admin, head_of("llama").folder, replaces="another")
    until(lambda: stored() == 2 + 3, seconds=10)  # the served head's, and ModelOpt's to go back to
    admin.act("rollback")
    until(lambda: stored() == 3, seconds=10)
    assert fetched(admin, tmp_path) == eagle.status(server)["head"]["id"] != ids[0]
    assert_drafts_as(other, server)
    admin.act("rollback")
    until(lambda: stored() == 0, seconds=10)


def test_an_upload_that_is_too_large_or_cut_or_no_head_leaves_nothing(
    server, admin, stored, head, tmp_path
):
    def begin(length):
        upload = http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)
        headers = {"Authorization": f"Bearer {ADMIN[1]}", "Content-Length": length}
        headers["Content-Type"] = "multipart/form-data; boundary=x"
        start = b'--x\r\nContent-Disposition: form-data; name="a"; filename="a"\r\n\r\n'
        upload.request("POST", "/eagle3/deliver", start + bytes(2 << 20), headers)
        return contextlib.closing(upload)

    routes = httpx.get(f"{server.url}/openapi.json", timeout=60).json()["paths"]
    limit = routes["/eagle3/deliver"]["post"]["x-most-bytes"]
    assert 1 < (limit - (16 << 20)) / (head.folder / WEIGHTS).stat().st_size < 2
    with begin(limit + 1) as upload:
        assert upload.getresponse().status == 413
    with begin(limit):
        until(lambda: stored() == 1, seconds=10)
    until(lambda: stored() == 0, seconds=10)
    folder = tiny.edited_copy(head.folder, tmp_path / "head")
    for size, cause in ((2 * limit, "this route takes"), (5000, "cut short")):
        os.truncate(folder / WEIGHTS, size)
        with pytest.raises(Refusal, match=cause):
            deliver(admin, folder)
    until(lambda: stored() == 0, seconds=10)
    assert "Traceback" not in server.log


def test_files_that_no_longer_hold_the_served_head_are_not_taken_for_it(admin, head_of, tmp_path):
    folder = tiny.edited_copy(head_of("llama").folder, tmp_path / "head")
    admin.act("swap", head=str(folder))
    shutil.copy(head_of("llama", updates=60).folder / WEIGHTS, folder)
    with pytest.raises(UserError, match="no longer hold"):
        fetch_head(admin, tmp_path / "fetched")
    shutil.rmtree(folder)
    with pytest.raises(Refusal, match="has no weights"):
        fetch_head(admin, tmp_path / "fetched")


def test_the_target_is_fetched_as_it_was_last_loaded(server, admin, target, tmp_path):
    tensors = load_file(target.folder / WEIGHTS)
    tensors["lm_head.weight"] *= 2
    (updated := tmp_path / "updated").mkdir()
    shutil.copy(target.folder / "config.json", updated)
    save_file(tensors, updated / WEIGHTS)
    assert eagle.post(server, "update_weights_from_disk", model_path=str(updated))["success"]
    fetch_target(admin, folder := tmp_path / "fetched")
    assert torch.equal(TargetWeights.load(folder).lm_head, tensors["lm_head.weight"])
    assert (folder / "tokenizer.json").exists()  # of the launch
