"""The policy against simulated machines, whose best size is known."""

import random

import pytest

from sgl_eagle3.drafting.policy import ZERO_STEPS, AdaptivePolicy, DraftSize, sizes_up_to

SIZES = sizes_up_to(DraftSize(4, 5), topk=1)


def seconds(size, requests):
    """Eight rows come free, and each further one costs."""
    return 0.01 * (max(1, requests * size.nodes / 8) + 0.04 * size.steps)


def tokens(size, acceptance):
    return sum(acceptance**depth for depth in range(size.nodes))


def share_of_best(policy, requests, acceptance, steps=1000, seed=0):
    rng, made, spent = random.Random(seed), 0.0, 0.0
    for _ in range(steps):
        size = policy.choose(requests)
        hits, going = [], requests
        for _ in range(size.nodes - 1):
            hits.append(going := sum(rng.random() < acceptance for _ in range(going)))
        hiccup = 20 if rng.random() < 0.01 else 1
        policy.observe(size, requests, hits, seconds(size, requests) * rng.gauss(1, 0.03) * hiccup)
        made, spent = made + tokens(size, acceptance), spent + seconds(size, requests)
    return made / spent / max(tokens(size, acceptance) / seconds(size, requests) for size in SIZES)


@pytest.mark.parametrize("requests", [1, 3, 4, 16, 33])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.9])
def test_it_comes_close_to_the_best_size(requests, acceptance):
    assert share_of_best(AdaptivePolicy(SIZES), requests, acceptance) > 0.96


def test_it_comes_back_when_the_load_falls():
    policy = AdaptivePolicy(SIZES)
    share_of_best(policy, 32, 0.7)
    assert policy.choose(32) == ZERO_STEPS
    assert share_of_best(policy, 1, 0.7, steps=200) > 0.93


def test_it_comes_back_when_acceptance_returns():
    policy = AdaptivePolicy(SIZES)
    share_of_best(policy, 1, 0)
    assert share_of_best(policy, 1, 0.8) > 0.9


def test_it_comes_back_after_a_stall():
    policy = AdaptivePolicy(SIZES)
    share_of_best(policy, 1, 0.8)
    for _ in range(5):
        size = policy.choose(1)
        policy.observe(size, 1, [1] * (size.nodes - 1), 0.5)
    assert share_of_best(policy, 1, 0.8, steps=300) > 0.93


@pytest.mark.parametrize("requests", [1, 4])
@pytest.mark.parametrize("plain_steps_stall_too", [False, True])
def test_a_stall_in_the_first_trial_does_not_end_drafting(requests, plain_steps_stall_too):
    """As when the server warms up while another is loading."""
    policy = AdaptivePolicy(SIZES)
    for _ in range(6):
        size = policy.choose(1)
        stall = 0.5 if size.steps or plain_steps_stall_too else 0
        policy.observe(size, 1, [1] * (size.nodes - 1), seconds(size, 1) + stall * size.nodes)
    share_of_best(policy, 1, 0.8, steps=3)
    assert share_of_best(policy, requests, 0.8, steps=300) > 0.9


def test_no_choice_depends_on_the_last_steps_tokens():
    lucky, unlucky = AdaptivePolicy(SIZES), AdaptivePolicy(SIZES)
    for policy, hits in ((lucky, 500), (unlucky, 0)):
        share_of_best(policy, 1, 0.3)
        policy.observe(SIZES[-1], 500, [hits] * 4, None)
    assert lucky.choose(1) == unlucky.choose(1)
    for policy in (lucky, unlucky):
        policy.observe(ZERO_STEPS, 1, [], None)
    assert lucky.choose(1) > unlucky.choose(1)


@pytest.mark.parametrize("topk", [1, 2, 8])
@pytest.mark.parametrize("steps", range(1, 8))
def test_sizes_rise_and_can_be_filled(topk, steps):
    nodes = steps + 1 if topk == 1 else min(2 * steps + 1, 12)
    sizes = sizes_up_to(DraftSize(steps, nodes), topk)
    assert len({size.steps for size in sizes}) == len({size.nodes for size in sizes}) == len(sizes)
    assert sizes == sorted(sizes)
    assert all(size.nodes - 1 <= topk + (size.steps - 1) * topk**2 for size in sizes[1:])


def test_a_draining_batch_tries_each_size_once_and_not_at_every_batch_size():
    policy = AdaptivePolicy(SIZES)
    shares = [share_of_best(policy, requests, 0.5, steps=6) for requests in range(32, 8, -1)]
    assert sum(share < 0.99 for share in shares) < len(SIZES)


def test_a_full_machine_is_not_asked_to_try_ever_larger_sizes():
    """Even when each further node would be accepted, the smallest draft shows what nodes cost."""
    policy = AdaptivePolicy(sizes_up_to(DraftSize(3, 8), topk=4))
    for _ in range(30):
        size = policy.choose(16)
        assert size.nodes <= 2
        policy.observe(size, 16, [9] * (size.nodes - 1), seconds(size, 16))


def test_it_rests_at_a_tie():
    policy, chosen = AdaptivePolicy(SIZES[:2]), []
    for _ in range(100):
        chosen.append(size := policy.choose(16))
        policy.observe(size, 16, [8] * size.steps, 0.148 if size.steps else 0.1)
    assert chosen.count(ZERO_STEPS) > 80


def after_a_stall_without_drafts():
    policy = AdaptivePolicy(SIZES)
    for _ in range(2):
        policy.observe(policy.choose(32), 32, [], 50 * seconds(ZERO_STEPS, 32))
    return policy


def test_a_stall_without_drafts_does_not_make_drafts_look_cheap():
    assert share_of_best(after_a_stall_without_drafts(), 32, 0.3, steps=400) > 0.85


def test_the_speedup_never_exceeds_the_accept_length():
    policy = after_a_stall_without_drafts()
    for _ in range(4):
        policy.observe(SIZES[1], 32, [16], seconds(SIZES[1], 32))
    assert policy.speedup <= 1.5
