"""Reading the head for a swap, while its files or its branch move."""

import os
import struct

import psutil
import pytest

from sgl_eagle3.check import Launch, replacement
from sgl_eagle3.checkpoint import values
from sgl_eagle3.checkpoint.hub_requests import cached_snapshot
from sgl_eagle3.checkpoint.tensors import StoredTensor
from sgl_eagle3.checkpoint.values import identify
from sgl_eagle3.findings import Refusal
from support import local_hub
from support.checkpoints import Pair
from support.local_hub import serving

WEIGHTS = "model.safetensors"


@pytest.fixture
def other(pair):
    """The same head but for one value."""
    pair.write()
    folder = Pair.sound(pair.root / "other").write().head
    data = bytearray((folder / WEIGHTS).read_bytes())
    at = replacement.read_head(replacement.Folder(folder)).tensors["fc.weight"].offset
    data[at : at + 2] = struct.pack("<H", 0x3C00)
    (folder / WEIGHTS).write_bytes(data)
    assert identify(folder).id != identify(pair.head).id
    return folder


def read(pair, head, revision=None):
    served = pair.check().plan
    return replacement.read_replacement(pair.paths[0], str(head), revision, Launch(), served)


def after_the_first(name, monkeypatch, change):
    original, changes = getattr(replacement, name), [change]

    def and_change(*arguments):
        result = original(*arguments)
        while changes:
            changes.pop()()
        return result

    monkeypatch.setattr(replacement, name, and_change)


@pytest.mark.parametrize("moment", ["judge", "read_bytes", "identify"])
@pytest.mark.parametrize("how", ["renamed", "overwritten", "there and back"])
def test_a_head_that_changes_while_it_is_read_is_refused(pair, other, monkeypatch, moment, how):
    served, new = pair.head / WEIGHTS, other / WEIGHTS

    def change():
        if how == "overwritten":
            served.write_bytes(new.read_bytes())
            return
        os.link(served, kept := pair.root / "kept")
        new.replace(served)
        if how == "there and back":
            kept.replace(served)

    after_the_first(moment, monkeypatch, change)
    with pytest.raises(Refusal, match="changed while it was being read"):
        read(pair, pair.head)


def test_a_link_is_followed_once(pair, other, monkeypatch):
    (current := pair.root / "current").symlink_to(pair.head)
    (moved := pair.root / "moved").symlink_to(other)
    after_the_first("read_bytes", monkeypatch, lambda: moved.replace(current))
    assert read(pair, current).identity == identify(pair.head)


def test_a_revision_is_resolved_once(pair, other, monkeypatch):
    def move_the_branch():
        hub.revisions["new"], hub.commit = pair.head, "second"

    with serving(pair.head, pair.root / "cache", monkeypatch) as hub:
        hub.revisions["new"] = other
        replacement.open_source("owner/head", "new")
        commit = cached_snapshot("owner/head", "new").name
        hub.revisions[commit] = other
        digest = local_hub._digest  # a commit is its own commit
        monkeypatch.setattr(
            local_hub, "_digest", lambda data: commit if commit.encode() in data else digest(data)
        )
        after_the_first("judge", monkeypatch, move_the_branch)
        identity = read(pair, "owner/head", "new").identity
        assert identity.id == identify(other).id and identity.path.endswith(commit)
        with pytest.raises(Refusal, match="no revision v9"):
            read(pair, "owner/head", "v9")
    with pytest.raises(Refusal, match="has no revisions"):
        read(pair, other, "new")


def test_no_tensor_is_zeroed_before_it_is_read(monkeypatch):
    """That would happen in one go, under the GIL, while the scheduler waits."""
    size, memory, grown = 128 << 20, psutil.Process().memory_info, []

    def chunks(*_):
        grown.append(memory().rss - before)
        yield b"\1"

    monkeypatch.setattr(values, "read_chunks", chunks)
    before = memory().rss
    assert values.read_bytes(None, StoredTensor("large", "U8", (size,), WEIGHTS, 0))[0] == 1
    assert grown[0] < size / 4
