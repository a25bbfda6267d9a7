"""Which requests share a namespace in the prefix cache, in cases that no test server has."""

from types import SimpleNamespace

import pytest

from sgl_eagle3.checkpoint.values import HeadIdentity

PARENT, CHILD = HeadIdentity("parent"), HeadIdentity("child", provenance={"parent": "parent"})


@pytest.fixture
def cache(monkeypatch):
    from sgl_eagle3_srt.weight_sync import prefix_cache

    monkeypatch.setattr(prefix_cache, "_namespace", "")
    monkeypatch.setattr(prefix_cache, "_namespaces", {})
    monkeypatch.setattr(prefix_cache, "gather_in_replica", lambda own: [own])
    return prefix_cache


def key_of_a_request(cache, scheduler=None, session=None):
    request = SimpleNamespace(extra_key=None, session_params=session)
    cache.in_namespace(lambda *_: None, scheduler, request)
    return request.extra_key


@pytest.mark.parametrize("is_blank", [False, True])
def test_a_child_shares_with_its_parent_unless_that_has_cached_nothing(cache, is_blank):
    cache.change_head(HeadIdentity("parent", provenance={"blank": is_blank}), CHILD)
    assert bool(key_of_a_request(cache)) == is_blank


def test_a_node_that_could_not_identify_its_head_follows_the_first_rank(cache, monkeypatch):
    monkeypatch.setattr(cache, "gather_in_replica", lambda own: ["", own])
    cache.change_head(HeadIdentity(), CHILD)
    assert key_of_a_request(cache) is None


@pytest.mark.both_versions
def test_only_a_streaming_session_stays_in_the_namespace_of_its_first_turn(cache):
    from sglang.srt.managers.io_struct import SessionParams
    from sglang.srt.session.session_controller import Session, SessionController

    def keys():
        sessions = (SessionParams(id=name) for name in ("streaming", "branching", "unknown"))
        return [key_of_a_request(cache, scheduler, session) for session in sessions]

    scheduler = SimpleNamespace(session_controller=SessionController(None))
    for name in ("streaming", "branching"):
        scheduler.session_controller.sessions[name] = Session(0, name, name == "streaming")
    assert keys() == [None] * 3
    cache.change_head(PARENT, HeadIdentity("stranger"))
    assert (new := key_of_a_request(cache)) and keys() == [None, new, new]
