"""Which heads share a namespace in the prefix cache, where no test server has such ranks."""

from types import SimpleNamespace

import pytest

from sgl_eagle3.checkpoint.values import HeadIdentity

CHILD = HeadIdentity("child", provenance={"parent": "parent"})


@pytest.fixture
def key_after(monkeypatch):
    """Of a request, once CHILD has replaced the launched head; `ahead` are earlier ranks' keys."""
    from sgl_eagle3_srt.weight_sync import prefix_cache

    def key(launched, *ahead):
        monkeypatch.setattr(prefix_cache, "_namespace", "")
        monkeypatch.setattr(prefix_cache, "_namespaces", {})
        monkeypatch.setattr(prefix_cache, "gather_in_replica", lambda own: [*ahead, own])
        prefix_cache.change_head(launched, CHILD)
        request = SimpleNamespace(extra_key="")
        prefix_cache.in_namespace(lambda *_: None, None, request)
        return request.extra_key

    return key


def test_no_head_shares_with_a_blank_one_which_has_cached_nothing(key_after):
    assert not key_after(HeadIdentity("parent"))
    assert key_after(HeadIdentity("parent", provenance={"blank": True}))


def test_a_node_that_could_not_identify_its_head_follows_the_first_rank(key_after):
    assert key_after(HeadIdentity())
    assert not key_after(HeadIdentity(), key_after(HeadIdentity("parent")))
