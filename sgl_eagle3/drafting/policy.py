"""Chooses each step's draft size and its budget of tokens, for the most tokens per second."""

import bisect
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgl_eagle3.drafting.acceptance import Acceptance, worths
from sgl_eagle3.drafting.sizes import NO_DRAFTS, Choice, DraftSize, Ladder
from sgl_eagle3.drafting.step_costs import Array, StepCosts

_WARM_UP_STEPS, _STEPS_BETWEEN_FITS = 3, 32
_SETTLED = 0.08  # a cost with a larger standard error gets the benefit of the doubt
_TRIAL_STEPS = 2  # that are timed
_TRIAL_SHARE = 0.005  # of the time, which trying other sizes may lose
_LEAST_LOSS = 0.05  # of a trial's step: even a tie is not tried all the time
_LONGEST_WAIT = 1024  # steps between trials, whatever the last seemed to lose
_SPEEDUP_STEPS = 256
# What drafts cost beyond their steps: the head's prefill, and the tokens past a request's end.
_HIDDEN_COST = 0.02
# Drafts also make requests end apart, so each of their successors has a prefill of its own. Without
# graphs, one takes that many steps more than its share of a common one.
_EAGER_PREFILL_STEPS, _MOST_PREFILL_COST = 2, 0.15
_TURNOVER_STEPS = 512


class Step(NamedTuple):
    """A decode step that has ended."""

    choice: Choice
    requests: int
    accepted: int  # drafts, in the whole batch
    chances: Array | None  # [requests, drafts]
    seconds: float | None  # not every step can be timed


class _Menu(NamedTuple):
    """Every choice for one number of requests, size by size. The first has no drafts."""

    choices: list[Choice]
    places: dict[DraftSize, slice]
    tokens: NDArray[np.int64]
    terms: Array

    def nearest(self, choice: Choice) -> int:
        place = self.places[choice.size]
        at = bisect.bisect_left(self.choices, choice, place.start, place.stop)
        return min(at, place.stop - 1)


class _Forecast(NamedTuple):
    menu: _Menu
    costs: Array  # of each choice, in steps without drafts
    earned: Array  # tokens for each request, as a geometric mean
    is_in_doubt: NDArray[np.bool_]
    best: int

    @property
    def speed(self) -> float:
        return float(self.earned[self.best] / self.costs[self.best])

    def loss(self, index: int) -> float:
        """By which a step of that choice falls behind, in steps of the best."""
        behind = (self.costs[index] - self.earned[index] / self.speed) / self.costs[self.best]
        return max(float(behind), _LEAST_LOSS)


class AdaptivePolicy:
    """Only what is known before a step samples goes into its choice, which keeps it exact."""

    def __init__(self, ladder: Ladder) -> None:
        self.ladder = ladder
        self.must_draft = False  # with the head, for those who watch it
        self.is_blank = False  # the head, which then is neither chosen nor tried
        self._costs = StepCosts(ladder)
        self._acceptance = {size: Acceptance(size) for size in ladder.sizes}
        self._menu = lru_cache(64)(self._new_menu)
        self._forecasts: dict[int, _Forecast] = {}  # by requests, since the last fit
        self._steps, self._next_fit = 0, 0
        self._last_run = dict.fromkeys(ladder.sizes, 0)
        self._last_timed: Step | None = None
        self._allowance = 0.0  # the steps that trials may lose
        self._trial: Choice | None = None
        self._trial_timings = 0
        self._prefilled, self._decoded = 0.0, 128.0  # recent requests, and their tokens
        self._earned = self._spent = 0.0  # in recent steps, for each request

    @property
    def speedup(self) -> float | None:
        """Of the recent steps, over steps without drafts at the same batch sizes."""
        return self._earned / self._spent if self._spent else None

    def change_head(self, is_blank: bool) -> None:
        self.is_blank, self._forecasts, self._trial = is_blank, {}, None
        self._earned = self._spent = 0.0

    def choose(self, requests: int) -> Choice:
        if self._steps < _WARM_UP_STEPS and not self.must_draft:
            return Choice(NO_DRAFTS, requests)
        if self._steps >= self._next_fit:
            self._costs.fit()
            self._forecasts, self._next_fit = {}, self._steps + _STEPS_BETWEEN_FITS
        forecast = self._forecast_for(requests)
        choices, chosen = forecast.menu.choices, forecast.best
        if self._trial is None and self._allowance > 0:
            self._trial, self._trial_timings = choices[self._most_overdue(forecast)], 0
        if self._trial:
            chosen = forecast.menu.nearest(self._trial)
            self._trial = choices[chosen]
            most_debt = _LONGEST_WAIT * _TRIAL_SHARE
            self._allowance = max(self._allowance - forecast.loss(chosen), -most_debt)
        if self.must_draft and not choices[chosen].size.steps:
            with_head = np.array([size.steps > 0 for size, _ in choices])
            chosen, self._trial = int((with_head * forecast.earned / forecast.costs).argmax()), None
        return choices[chosen]

    def budget(self, choice: Choice, chances: Array) -> int:
        """Better than the choice's own, where the host has the draft's chances without waiting."""
        if choice == self._trial:
            return choice.tokens
        forecast = self._forecast_for(len(chances))
        place = forecast.menu.places[choice.size]
        tokens = forecast.menu.tokens[place]
        likeliest = np.argsort(-chances, axis=None, kind="stable")
        worth = worths(self._acceptance[choice.size].trust * chances)[likeliest]
        earned = np.exp(np.append(0, worth.cumsum())[tokens - len(chances)] / len(chances))
        return int(tokens[(earned / forecast.costs[place]).argmax()])

    def observe_eager_prefill(self, requests: int) -> None:
        self._prefilled += requests

    def observe(self, step: Step) -> None:
        (size, tokens), requests = step.choice, step.requests
        forecast = self._forecast_for(requests)
        index = forecast.menu.nearest(step.choice)
        if step.chances is not None:
            self._acceptance[size].rest(self._steps - self._last_run[size])
            self._acceptance[size].observe(step.chances, tokens - requests, step.accepted)
        self._steps = self._last_run[size] = self._steps + 1
        self._allowance = min(self._allowance + _TRIAL_SHARE, _LEAST_LOSS)  # a pause saves none up
        kept = 1 - 1 / _TURNOVER_STEPS
        self._prefilled *= kept
        self._decoded = kept * self._decoded + requests + step.accepted
        kept = 1 - 1 / _SPEEDUP_STEPS
        self._earned = kept * self._earned + 1 + step.accepted / requests
        self._spent = kept * self._spent + max(1, float(forecast.costs[index]))
        if step.seconds:
            is_repeat = self._costs.observe(requests, forecast.menu.terms[index], step.seconds)
            self._last_timed = step
            self._trial_timings += bool(self._trial and self._trial.size == size)
            if has_ended := self._trial and self._trial_timings >= _TRIAL_STEPS:
                self._trial = None
            if has_ended or (is_repeat and forecast.is_in_doubt[index]):
                self._next_fit = 0

    def _forecast_for(self, requests: int) -> _Forecast:
        if requests not in self._forecasts:
            self._forecasts[requests] = self._new_forecast(requests)
        return self._forecasts[requests]

    def _new_forecast(self, requests: int) -> _Forecast:
        menu, present = self._menu(requests), 0
        if last := self._last_timed:
            size, tokens = last.choice
            present = menu.nearest(Choice(size, tokens * requests // last.requests))
        expected, doubt = self._costs.beside(menu.terms, menu.terms[present])
        # Whatever could win is tried, and its first step next to the present one settles much.
        hoped = expected - 2 * np.maximum(0, doubt - _SETTLED)
        costs, earned = np.exp(hoped - hoped[0]), np.empty_like(hoped)
        prefills = (requests - 1) * self._prefilled / self._decoded
        hidden = _HIDDEN_COST + min(_EAGER_PREFILL_STEPS * prefills, _MOST_PREFILL_COST)
        for size, place in menu.places.items():
            # More tokens never take less time, whatever noise has made of the curve.
            costs[place] = np.maximum.accumulate(costs[place])
            costs[place] *= 1 + hidden * (size != NO_DRAFTS)
            verified = menu.tokens[place] / requests - 1
            earned[place] = np.exp(self._worth(size, verified)) * self._offers(size)
        return _Forecast(menu, costs, earned, doubt > _SETTLED, int((earned / costs).argmax()))

    def _offers(self, size: DraftSize) -> bool:
        return not (self.is_blank and size.steps)

    def _worth(self, size: DraftSize, verified: Array) -> Array:
        """A draft holds each smaller one, so the size that saw the latest traffic bounds others."""
        latest = max(self.ladder.sizes[1:], key=self._last_run.__getitem__)
        own, bound = (self._acceptance[each].worth(verified) for each in (size, latest))
        if size.fits_in(latest):
            return np.minimum(own, bound)
        return np.maximum(own, bound) if latest.fits_in(size) else own

    def _new_menu(self, requests: int) -> _Menu:
        choices: list[Choice] = []
        places = {}
        for size in self.ladder.sizes:
            first = len(choices)
            choices += [Choice(size, tokens) for tokens in self.ladder.budgets(size, requests)]
            places[size] = slice(first, len(choices))
        terms = self._costs.terms(choices, requests)
        return _Menu(choices, places, np.array([n for _, n in choices]), terms)

    def _most_overdue(self, forecast: _Forecast) -> int:
        """The size that has rested longest for what it seems to lose, at its best budget."""
        menu, urgencies = forecast.menu, {}
        # A trial that verifies no draft would not show whether its chances can be trusted.
        speeds = forecast.earned / forecast.costs * (menu.tokens > menu.tokens[0])
        for size, place in menu.places.items():
            if size != menu.choices[forecast.best].size and self._offers(size):
                index = place.start + int(speeds[place].argmax())
                urgencies[index] = (self._steps - self._last_run[size]) / min(
                    1, forecast.loss(index)
                )
        return max(urgencies, key=urgencies.__getitem__, default=forecast.best)
