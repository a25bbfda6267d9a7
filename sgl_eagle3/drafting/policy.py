"""Chooses each step's draft size and its budget of tokens, for the most tokens per second."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgl_eagle3.drafting.acceptance import Acceptance
from sgl_eagle3.drafting.sizes import NO_DRAFTS, Choice, DraftSize, Ladder
from sgl_eagle3.drafting.step_costs import Array, StepCosts

_STEPS_BETWEEN_FITS = 32
_TRIAL_STEPS = 2  # that are timed
_TRIAL_SHARE = 0.005  # of the time, which trying other sizes may lose
_LONGEST_WAIT = 256  # steps between trials
_LEAST_LOSS = 0.05  # of a step: even a tie is not tried all the time
_SPEEDUP_STEPS = 256
# Of a step with drafts. Its time hides the head's prefill, and the tokens past a request's end.
_HIDDEN_COST = 0.02


class Step(NamedTuple):
    """A decode step that has ended."""

    choice: Choice
    requests: int
    accepted: int  # drafts, in the whole batch
    chances: Array | None  # [requests, drafts]
    seconds: float | None  # not every step can be timed


class _Menu(NamedTuple):
    """Every choice for one number of requests, size by size."""

    choices: list[Choice]
    places: dict[DraftSize, slice]
    tokens: NDArray[np.int64]
    terms: Array


class _Forecast(NamedTuple):
    requests: int
    menu: _Menu
    seconds: Array  # of each choice
    earned: Array  # tokens
    best: int

    @property
    def speed(self) -> float:
        return float(self.earned[self.best] / self.seconds[self.best])

    def loss(self, index: int) -> float:
        """The seconds by which a step of that choice falls behind the best."""
        behind = self.seconds[index] - self.earned[index] / self.speed
        return float(max(behind, _LEAST_LOSS * self.seconds[self.best]))


class AdaptivePolicy:
    """Only what is known before a step samples goes into its choice, which keeps it exact."""

    def __init__(self, ladder: Ladder) -> None:
        self.ladder = ladder
        self.must_draft = False  # with the head, for those who watch it
        self._costs = StepCosts(ladder)
        self._acceptance = {size: Acceptance(size) for size in ladder.sizes}
        self._menu = lru_cache(64)(self._new_menu)
        self._forecast: _Forecast | None = None
        self._steps_to_fit = 0
        self._clock = self._allowance = 0.0  # seconds: in all, and that trials may lose
        self._last_seen = dict.fromkeys(ladder.sizes, 0.0)
        self._trial: Choice | None = None
        self._trial_steps = self._trial_timings = 0
        self._spent = self._without_drafts = 0.0  # seconds for the recent tokens, fading

    @property
    def speedup(self) -> float | None:
        """Of the recent steps, over steps without drafts at the same batch sizes."""
        return self._without_drafts / self._spent if self._spent else None

    def choose(self, requests: int) -> Choice:
        if not self._clock:
            return Choice(NO_DRAFTS, requests)
        forecast = self._forecast_for(requests)
        choices, chosen = forecast.menu.choices, forecast.best
        if self._trial and (self._trial_timings >= _TRIAL_STEPS or self._trial not in choices):
            tried = self._nearest(forecast, self._trial)
            self._allowance -= self._trial_steps * forecast.loss(tried)
            self._trial = None
        # A trial that met a stall must not hold up the next for long.
        most_debt = _LONGEST_WAIT * _TRIAL_SHARE * forecast.seconds[chosen]
        self._allowance = max(self._allowance, -most_debt)
        if self._trial is None and self._allowance > 0:
            self._start_trial(forecast)
        if self._trial:
            self._trial_steps += 1
            chosen = choices.index(self._trial)
        if self.must_draft and not choices[chosen].size.steps:
            with_head = np.array([size.steps > 0 for size, _ in choices])
            chosen = int((with_head * forecast.earned / forecast.seconds).argmax())
        return choices[chosen]

    def budget(self, choice: Choice, chances: Array) -> int:
        """Better than the choice's own, where the host has the draft's chances without waiting."""
        if choice == self._trial or not self._clock:
            return choice.tokens
        forecast = self._forecast_for(len(chances))
        place = forecast.menu.places[choice.size]
        tokens = forecast.menu.tokens[place]
        earned = np.append(0, -np.sort(-chances, axis=None)).cumsum()[tokens - len(chances)]
        worth = self._acceptance[choice.size].trust * earned / forecast.speed
        return int(tokens[(worth - forecast.seconds[place]).argmax()])

    def observe(self, step: Step) -> None:
        choice, requests = step.choice, step.requests
        if step.chances is not None:
            verified = choice.tokens - requests
            self._acceptance[choice.size].observe(step.chances, verified, step.accepted)
        if not step.seconds:
            return
        self._steps_to_fit -= 1
        self._trial_timings += choice == self._trial
        if self._costs.observe(choice, requests, step.seconds) or self._trial:
            self._steps_to_fit = 0
        seconds = step.seconds
        if (forecast := self._forecast) and forecast.requests == requests:
            seconds = min(seconds, forecast.seconds[self._nearest(forecast, choice)])  # no stalls
            kept, plain = 1 - 1 / _SPEEDUP_STEPS, min(seconds, forecast.seconds[0])
            self._spent = kept * self._spent + seconds
            earned = 1 + step.accepted / requests
            self._without_drafts = kept * self._without_drafts + earned * plain
            self._allowance += _TRIAL_SHARE * seconds
        self._clock += seconds
        self._last_seen[choice.size] = self._clock

    def _forecast_for(self, requests: int) -> _Forecast:
        if self._steps_to_fit <= 0:
            self._costs.fit()
            self._steps_to_fit, self._forecast = _STEPS_BETWEEN_FITS, None
        if self._forecast is None or self._forecast.requests != requests:
            self._forecast = self._new_forecast(requests)
        return self._forecast

    def _new_forecast(self, requests: int) -> _Forecast:
        menu = self._menu(requests)
        seconds = self._costs.hoped_seconds(menu.terms)
        earned = np.empty_like(seconds)
        for size, place in menu.places.items():
            # More tokens never take less time, whatever noise has made of the prices.
            seconds[place] = np.maximum.accumulate(seconds[place])
            seconds[place] *= 1 + _HIDDEN_COST * (size != NO_DRAFTS)
            verified = menu.tokens[place] / requests - 1
            # A draft holds each smaller one, whose steps may be more recent.
            within = (self._acceptance[each] for each in menu.places if each.fits_in(size))
            accepted = np.max([each.drafts_accepted(verified) for each in within], 0)
            earned[place] = requests * (1 + accepted)
        return _Forecast(requests, menu, seconds, earned, int((earned / seconds).argmax()))

    def _new_menu(self, requests: int) -> _Menu:
        choices: list[Choice] = []
        places = {}
        for size in self.ladder.sizes:
            first = len(choices)
            choices += [Choice(size, tokens) for tokens in self.ladder.budgets(size, requests)]
            places[size] = slice(first, len(choices))
        tokens = np.array([choice.tokens for choice in choices])
        return _Menu(choices, places, tokens, self._costs.terms(choices, requests))

    def _start_trial(self, forecast: _Forecast) -> None:
        """Of the size that has rested longest for what it seems to lose, at its best budget."""
        menu, best = forecast.menu, forecast.best
        # A trial that verifies no draft would not show whether its chances can be trusted.
        speeds = forecast.earned / forecast.seconds * (menu.tokens > forecast.requests)
        urgencies = {}
        for size, place in menu.places.items():
            if size != menu.choices[best].size:
                index = place.start + int(speeds[place].argmax())
                # A size that seems to lose more than a step may only have met a stall.
                loss = min(forecast.loss(index), forecast.seconds[best])
                urgencies[menu.choices[index]] = (self._clock - self._last_seen[size]) / loss
        self._trial = max(urgencies, key=urgencies.__getitem__)
        self._trial_steps = self._trial_timings = 0
        self._acceptance[self._trial.size].grow_stale()

    @staticmethod
    def _nearest(forecast: _Forecast, choice: Choice) -> int:
        place = forecast.menu.places[choice.size]
        return place.start + int(abs(forecast.menu.tokens[place] - choice.tokens).argmin())
