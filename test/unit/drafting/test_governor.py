"""The governor against simulated machines, whose best gear is known."""

import random

import pytest

from sgl_eagle3.drafting.governor import OFF, Gear, Governor, gears_up_to

GEARS = gears_up_to(Gear(4, 5), topk=1)


def seconds(gear, requests):
    """Eight rows come free, and each further one costs."""
    return 0.01 * (max(1, requests * gear.nodes / 8) + 0.04 * gear.steps)


def tokens(gear, acceptance):
    return sum(acceptance**depth for depth in range(gear.nodes))


def share_of_best(governor, requests, acceptance, steps=1000, seed=0):
    rng, made, spent = random.Random(seed), 0.0, 0.0
    for _ in range(steps):
        gear = governor.choose(requests)
        hits, going = [], requests
        for _ in range(gear.nodes - 1):
            hits.append(going := sum(rng.random() < acceptance for _ in range(going)))
        hiccup = 20 if rng.random() < 0.01 else 1
        governor.observe(
            gear, requests, hits, seconds(gear, requests) * rng.gauss(1, 0.03) * hiccup
        )
        made, spent = made + tokens(gear, acceptance), spent + seconds(gear, requests)
    return made / spent / max(tokens(gear, acceptance) / seconds(gear, requests) for gear in GEARS)


@pytest.mark.parametrize("requests", [1, 3, 4, 16, 33])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.9])
def test_it_comes_close_to_the_best_gear(requests, acceptance):
    assert share_of_best(Governor(GEARS), requests, acceptance) > 0.96


def test_it_comes_back_when_the_load_falls():
    governor = Governor(GEARS)
    share_of_best(governor, 32, 0.7)
    assert governor.choose(32) == OFF
    assert share_of_best(governor, 1, 0.7, steps=200) > 0.93


def test_it_comes_back_when_acceptance_returns():
    governor = Governor(GEARS)
    share_of_best(governor, 1, 0)
    assert share_of_best(governor, 1, 0.8) > 0.9


def test_it_comes_back_after_a_stall():
    governor = Governor(GEARS)
    share_of_best(governor, 1, 0.8)
    for _ in range(5):
        gear = governor.choose(1)
        governor.observe(gear, 1, [1] * (gear.nodes - 1), 0.5)
    assert share_of_best(governor, 1, 0.8, steps=300) > 0.93


def test_no_choice_depends_on_the_last_steps_tokens():
    lucky, unlucky = Governor(GEARS), Governor(GEARS)
    for governor, hits in ((lucky, 500), (unlucky, 0)):
        share_of_best(governor, 1, 0.3)
        governor.observe(GEARS[-1], 500, [hits] * 4, None)
    assert lucky.choose(1) == unlucky.choose(1)
    for governor in (lucky, unlucky):
        governor.observe(OFF, 1, [], None)
    assert lucky.choose(1) > unlucky.choose(1)


@pytest.mark.parametrize("topk", [1, 2, 8])
@pytest.mark.parametrize("steps", range(1, 8))
def test_gears_rise_and_can_be_filled(topk, steps):
    nodes = steps + 1 if topk == 1 else min(2 * steps + 1, 12)
    gears = gears_up_to(Gear(steps, nodes), topk)
    assert len({gear.steps for gear in gears}) == len({gear.nodes for gear in gears}) == len(gears)
    assert gears == sorted(gears)
    assert all(gear.nodes - 1 <= topk + (gear.steps - 1) * topk**2 for gear in gears[1:])


def test_a_draining_batch_tries_each_gear_once_and_not_at_every_size():
    governor = Governor(GEARS)
    shares = [share_of_best(governor, requests, 0.5, steps=6) for requests in range(32, 8, -1)]
    assert sum(share < 0.99 for share in shares) < len(GEARS)
