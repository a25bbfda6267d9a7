"""The policy against simulated machines, whose best choice is known."""

import numpy as np
import pytest

from sgl_eagle3.drafting.policy import AdaptivePolicy, Step
from sgl_eagle3.drafting.sizes import NO_DRAFTS, Choice, DraftSize, Ladder, RaggedGraphs

FULL, BATCHES = DraftSize(4, 5), (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
GRAPHS = RaggedGraphs(sorted({n * width for n in BATCHES for width in (1, 5)})[:-1], True)
DENSE = Ladder.up_to(FULL, 1, BATCHES)
RAGGED = Ladder.up_to(FULL, 1, BATCHES, GRAPHS, has_lookup=True)
LADDERS = pytest.mark.parametrize("ladder", [DENSE, RAGGED], ids=["dense", "ragged"])


class Machine:
    """Eight rows come free, and each further one costs."""

    def __init__(self, ladder, seed=0, drift=0):
        self.ladder, self.policy = ladder, AdaptivePolicy(ladder)
        self.rng, self.choices = np.random.default_rng(seed), []
        self.drift = drift

    def seconds(self, choice, requests):
        (steps, nodes), tokens = choice
        padded = self.ladder.padded(requests)
        rows = padded * nodes if tokens == requests * nodes else tokens
        return 0.01 * (max(1, rows / 8) + 0.02 * (nodes > 1) + steps * (0.04 + 0.005 * padded))

    def chances(self, size, requests, acceptance, quoting):
        """The first `quoting` requests get all nodes from lookup, if there is room for them."""
        depths = np.arange(1, size.nodes)
        chances = np.tile(acceptance**depths * (depths <= size.steps), (requests, 1))
        chances[:quoting] = 0.95**depths
        return chances

    def earned(self, choice, requests, *traffic):
        chances = self.chances(choice.size, requests, *traffic)
        return requests - np.sort(-chances, axis=None)[: choice.tokens - requests].sum()

    def step(self, requests, acceptance, quoting=0, stall=0, boast=None):
        choice = self.policy.choose(requests)
        earned = self.earned(choice, requests, acceptance, quoting)
        seconds, drafts = self.seconds(choice, requests), choice.tokens - requests
        accepted = self.rng.binomial(drafts, (earned - requests) / max(1, drafts))
        said = self.chances(choice.size, requests, boast or acceptance, quoting)
        noise = self.rng.normal(1, 0.03) * (20 if self.rng.random() < 0.01 else 1)
        timed = seconds * noise * (1 + self.drift * np.sin(len(self.choices) / 23)) + stall
        self.policy.observe(Step(choice, requests, accepted, said if said.size else None, timed))
        self.choices.append(choice)
        return earned, seconds

    def share_of_best(self, requests, acceptance, quoting=0, steps=1000, **more):
        earned, spent = np.sum(
            [self.step(requests, acceptance, quoting, **more) for _ in range(steps)], 0
        )
        choices = (
            Choice(size, tokens)
            for size in self.ladder.sizes
            for tokens in self.ladder.budgets(size, requests)
        )
        best = max(
            self.earned(choice, requests, acceptance, quoting) / self.seconds(choice, requests)
            for choice in choices
        )
        return earned / spent / best


@LADDERS
@pytest.mark.parametrize("requests", [1, 3, 4, 16, 33])
@pytest.mark.parametrize("acceptance", [0, 0.3, 0.6, 0.9])
def test_it_comes_close_to_the_best_choice(ladder, requests, acceptance):
    assert Machine(ladder).share_of_best(requests, acceptance) > 0.96


@LADDERS
@pytest.mark.parametrize("requests", [1, 16])
def test_a_machine_whose_speed_drifts_does_not_mislead_it(ladder, requests):
    assert Machine(ladder, drift=0.4).share_of_best(requests, 0.5) > 0.96


def test_a_few_who_quote_do_not_take_the_head_from_the_others():
    machine = Machine(RAGGED)
    machine.share_of_best(2, 0.15, quoting=1)
    assert sum(size.steps > 0 for size, _ in machine.choices[-200:]) > 170


def test_those_who_quote_get_the_spare_tokens():
    machine = Machine(RAGGED)
    assert machine.share_of_best(4, 0.1, quoting=1) > 0.93
    assert sum(size.steps <= 1 and tokens == 8 for size, tokens in machine.choices[-100:]) > 85


@LADDERS
def test_a_head_that_is_sure_and_wrong_is_not_believed(ladder):
    assert Machine(ladder).share_of_best(4, 0, boast=0.99) > 0.95


@LADDERS
def test_it_comes_back_when_the_load_falls(ladder):
    machine = Machine(ladder)
    machine.share_of_best(32, 0.7)
    assert machine.choices[-50:].count(Choice(NO_DRAFTS, 32)) > 40
    assert machine.share_of_best(1, 0.7, steps=200) > 0.93


@LADDERS
def test_it_comes_back_when_acceptance_returns(ladder):
    machine = Machine(ladder)
    machine.share_of_best(1, 0)
    assert machine.share_of_best(1, 0.8) > 0.9


@LADDERS
def test_it_comes_back_after_a_stall(ladder):
    machine = Machine(ladder)
    machine.share_of_best(1, 0.8)
    machine.share_of_best(1, 0.8, steps=5, stall=0.5)
    assert machine.share_of_best(1, 0.8, steps=300) > 0.93


@LADDERS
@pytest.mark.parametrize("requests", [1, 4])
@pytest.mark.parametrize("first_sound_steps", [0, 2])
def test_a_stall_at_the_start_does_not_end_drafting(ladder, requests, first_sound_steps):
    """As when the server warms up while another is loading."""
    machine = Machine(ladder)
    for step in range(8):
        machine.step(1, 0.8, stall=0.5 * (step >= first_sound_steps))
    assert machine.share_of_best(requests, 0.8, steps=400) > 0.9


@LADDERS
def test_a_stall_without_drafts_does_not_make_drafts_look_cheap(ladder):
    machine = Machine(ladder)
    machine.step(32, 0.3, stall=2)
    assert machine.share_of_best(32, 0.3, steps=400) > 0.9


@LADDERS
def test_a_draining_batch_does_not_start_over_at_each_size(ladder):
    machine = Machine(ladder)
    machine.share_of_best(32, 0.5, steps=50)
    shares = [machine.share_of_best(requests, 0.5, steps=6) for requests in range(32, 8, -1)]
    assert np.mean(shares) > 0.95


@pytest.mark.parametrize(("answer_tokens", "drafts"), [(32, False), (2000, True)])
def test_a_slight_gain_is_not_worth_more_eager_prefills(answer_tokens, drafts):
    machine = Machine(RAGGED)
    for _ in range(600):
        earned, _ = machine.step(6, 0.65)
        machine.policy.observe_eager_prefill(earned / answer_tokens)
    assert (sum(size.steps > 0 for size, _ in machine.choices[-100:]) > 50) == drafts


@LADDERS
def test_it_learns_while_requests_come_and_go_at_every_step(ladder):
    machine = Machine(ladder)
    shares = [machine.share_of_best(32 - step % 5, 0.5, steps=1) for step in range(300)]
    assert np.mean(shares[50:]) > 0.96


def test_a_pause_saves_up_no_trials():
    machine = Machine(DENSE)
    machine.share_of_best(1, 0.8, steps=100)
    for _ in range(5000):
        machine.policy.observe(Step(Choice(NO_DRAFTS, 1), 1, 0, None, 0.01))
    assert machine.share_of_best(1, 0.8, steps=200) > 0.93


def test_a_budget_follows_the_chances_of_the_step_itself():
    machine = Machine(RAGGED)
    machine.share_of_best(4, 0.6)
    choice = Choice(FULL, 0)
    sure, unsure = (machine.policy.budget(choice, np.full((4, 4), each)) for each in (1.0, 0.05))
    assert sure == 20 and unsure <= 8


@LADDERS
def test_a_head_that_is_being_judged_drafts_under_any_load(ladder):
    machine = Machine(ladder)
    machine.share_of_best(32, 0, steps=50)
    machine.policy.must_draft = True
    machine.share_of_best(32, 0, steps=50)
    assert {choice.size.steps for choice in machine.choices[50:]} <= {1, 2, 4}


def test_the_speedup_is_the_tokens_gained_over_the_time_that_they_cost():
    machine = Machine(DENSE)
    assert machine.policy.speedup is None
    machine.share_of_best(1, 0.8, steps=2000)
    best, plain = Choice(FULL, 5), Choice(NO_DRAFTS, 1)
    gain = machine.earned(best, 1, 0.8, 0) * machine.seconds(plain, 1) / machine.seconds(best, 1)
    assert machine.policy.speedup == pytest.approx(gain, rel=0.1)


@pytest.mark.parametrize("ragged", [None, GRAPHS, GRAPHS._replace(take_full_size=False)])
@pytest.mark.parametrize("topk", [1, 2, 8])
@pytest.mark.parametrize("steps", range(1, 8))
def test_each_size_can_be_filled_and_has_a_state_of_its_own(ragged, topk, steps):
    full = DraftSize(steps, steps + 1 if topk == 1 else min(2 * steps + 1, 12))
    sizes = Ladder.up_to(full, topk, BATCHES, ragged, has_lookup=True).sizes
    assert sizes[0] == NO_DRAFTS and sizes[-1] == full
    built = [size for size in sizes if size.nodes < full.nodes]
    assert len({size.steps for size in [*built, full]}) == len(built) + 1
    assert all(size.nodes - 1 <= topk + (size.steps - 1) * topk**2 for size in built[1:])
    assert all(size.steps <= 1 for size in sizes[:-1] if size not in built)


@LADDERS
def test_a_blank_head_is_never_chosen_or_tried_and_its_successor_is(ladder):
    def steps_of_the_head(is_blank):
        machine.policy.change_head(is_blank)
        machine.share_of_best(2, 0.8, quoting=1, steps=600)
        return {choice.size.steps for choice in machine.choices[-600:]}

    machine = Machine(ladder)
    assert steps_of_the_head(is_blank=True) == {0}
    assert (machine.policy.speedup > 1.5) == (ladder is RAGGED)  # through lookup
    assert 4 in steps_of_the_head(is_blank=False)
    assert steps_of_the_head(is_blank=True) == {0}
