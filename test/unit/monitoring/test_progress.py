"""What `status` says of a head that is blank, or has learned."""

import math

import pytest

from sgl_eagle3.monitoring.advice import summarize
from sgl_eagle3.monitoring.progress import progress_of
from sgl_eagle3.monitoring.screen import render_status

SERVER = {
    **{"mode": "graph", "state": "stepped_aside", "lookup": True, "governor": True},
    **{"on_trial": False, "findings": [], "rounds": 100, "accept_length": 1.0, "speedup": 1.0},
    **dict.fromkeys(("drafted", "accepted"), {"head": [], "lookup": []}),
    "first_choice_rate": None,
    "recording": {"folder": "/traffic", "written": 1234},
}


def learned(*points):
    return {"history": [{"requests": n, "accept_length": length} for n, length in points]}


def status(provenance, **changes):
    head = {"id": "0123", "path": "/head", "provenance": provenance}
    return summarize([SERVER | {"head": head} | changes])


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([(400, 2.0)], 2.15),
        ([(100, 1.4), (200, 1.7), (400, 2.0), (800, 2.3)], 2.6),
        ([(400, 2.0), (1600, 2.1)], 2.15),
        ([(1000, 2.0), (1010, 2.1)], 2.25),
        ([(400, 2.4), (800, 2.0)], 2.0),
        ([(100, 1.0), (200, 3.0)], 3.4),
        ([(400, 3.95)], 4),
    ],
    ids=["one run", "steep", "flat", "noise", "falling", "a leap", "near the most"],
)
def test_the_estimate_for_twice_the_requests(points, expected):
    estimate = progress_of(learned(*points))["estimate"]
    assert estimate["requests"] == 2 * points[-1][0]
    assert estimate["accept_length"] == pytest.approx(expected, abs=0.011)


@pytest.mark.parametrize(
    "provenance",
    [
        None,
        {"date": "before there was a history"},
        {"history": 3},
        {"history": [None, "a", {"requests": 5}]},
        learned((0, 2), (5, math.nan), ("5", 2), (10**400, 2), (5, 1e300)),
    ],
)
def test_a_head_without_a_sound_history_has_no_progress(provenance):
    report = status(provenance)
    assert report["progress"] is None and "estimate" not in render_status(report)


def test_a_young_head_needs_traffic_and_no_probe():
    screen = render_status(status(learned((1200, 1.2)), first_choice_rate=0.15))
    assert "1.20 from 1,200 requests\nestimate       about 1.35 from 2,400 requests" in screen
    assert "sgl-eagle3 learn" in screen and "probe" not in screen


def test_a_blank_head_is_named_with_what_to_run():
    blank = {"blank": True, "history": []}
    screen = render_status(report := status(blank))
    assert report["progress"]["blank"] and report["pays"] is False
    assert "is blank" in screen and "--watch" in screen and "1,234 are recorded" in screen
    assert "learned " not in screen
    assert status(blank, speedup=1.3)["pays"] and status(blank, rounds=0)["pays"] is None
    assert "--eagle3-record" in status(blank, recording=None)["advice"]


def test_a_delivered_head_has_no_folder_and_all_recordings_count():
    server = SERVER | {"head": {"id": "0123", "path": None, "provenance": None}}
    screen = render_status(summarize([server, server]))
    assert "0123, as delivered" in screen and "2,468 requests" in screen
