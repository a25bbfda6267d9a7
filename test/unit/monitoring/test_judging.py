"""The watch on a head, and a new head's trial, on simulated requests."""

import random

import pytest

from sgl_eagle3.monitoring.trial import Score, has_passed, is_clearly_worse
from sgl_eagle3.monitoring.watch import HeadRecord, HeadWatch


def test_the_watch_raises_and_clears_as_acceptance_goes_and_returns():
    rng, watch = random.Random(0), HeadWatch()
    for rate, is_failing in ((0.4, False), (0.002, True), (0.2, False)):
        states = []
        for _ in range(2000):
            watch.observe(rng.random() < rate)
            states.append(watch.is_failing)
        assert set(states[200:]) == {is_failing}


def test_it_asks_for_drafts_only_until_it_has_decided():
    watch, asked = HeadWatch(), 0
    for _ in range(500):
        watch.observe(False)
        asked += watch.has_a_suspicion
    assert watch.is_failing and 0 < asked < 64


def request(rng, rate):
    """Texts differ widely in how well they are drafted."""
    own, guesses = rng.betavariate(4 * rate, 4 * (1 - rate)), rng.randint(5, 120)
    return guesses, sum(rng.random() < own for _ in range(guesses))


def is_rolled_back(rng, new_rate, old_rate):
    old, new = Score.of([request(rng, old_rate) for _ in range(100)]), []
    while not has_passed(Score.of(new)):
        new.append(request(rng, new_rate))
        if is_clearly_worse(Score.of(new), old):
            return True
    return False


@pytest.mark.parametrize(
    ("new", "old", "least", "most"),
    [(0.4, 0.4, 0, 1), (0.5, 0.4, 0, 0), (0.2, 0.5, 99, 100), (0.002, 0.15, 100, 100)],
    ids=["as good", "better", "worse", "random"],
)
def test_a_trial_that_is_looked_at_after_every_request(new, old, least, most):
    rng = random.Random(0)
    assert least <= sum(is_rolled_back(rng, new, old) for _ in range(100)) <= most


def test_a_hopeless_head_goes_without_a_comparison_unless_the_old_one_was_too():
    hopeless = Score.of([(50, 0)] * 3)
    assert is_clearly_worse(hopeless, Score.of([]))
    assert not is_clearly_worse(hopeless, hopeless)
    assert not is_clearly_worse(Score.of([(300, 0)]), Score.of([]))  # one odd request


def test_a_request_that_began_under_the_old_head_stays_out_of_the_trial():
    record = HeadRecord()
    record.steps = 1
    record.observe("old", rounds=9, is_right=False)
    record.observe("new", rounds=1, is_right=True)
    assert record.tallies == {"new": [1, 1]}
