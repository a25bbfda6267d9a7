"""Looks for the best settings on some texts, and keeps only what other texts confirm."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from sgl_eagle3.model.acceptance import accept_length, walk
from sgl_eagle3.probe.scoring import Candidate, Score, Scorer
from sgl_eagle3.probe.texts import LongChat, Text

USUAL_THETAS = (1e4, 1e5, 5e5, 1e6, 1e7)
CONFIRMED = 3.0  # standard errors
LEAST_GAIN = 1.02  # of the accept length; a weak head can gain less from a setting by luck

_QUICK_TOKENS = 400  # enough to tell the layers apart
_WORTH_A_MOVE = 2.0  # standard errors

# A smaller one would cut into ordinary prompts, of which the probe may have seen none.
SMALLEST_WINDOW = 512
SHORTEST_CHAT = 4 * SMALLEST_WINDOW

Window = int | None
Counts = Sequence[Sequence[int]]  # for each turn and answer token: the drafts that are accepted

_AS_GOOD = 0.99  # of the best score


@dataclass(frozen=True)
class Options:
    last_boundary: int
    embeddings: Sequence[str]
    thetas: Sequence[float]
    scalings: Sequence[dict[str, Any] | None]


class Search:
    def __init__(
        self,
        scorer: Scorer,
        options: Options,
        texts: Sequence[Text],
        steps: int,
        on_score: Callable[[], None],
    ) -> None:
        choosing, self._confirming = texts[::2], texts[1::2]
        lengths = itertools.accumulate(len(text.answer) for text in choosing)
        quick = choosing[: 1 + sum(length < _QUICK_TOKENS for length in lengths)]

        def scoring(some: Sequence[Text], steps: int) -> Callable[[Candidate], Score]:
            def score(candidate: Candidate) -> Score:
                on_score()
                return scorer.score(candidate, some, steps)

            return functools.cache(score)

        self._scorer, self._options, self._steps = scorer, options, steps
        self._quick = scoring(quick, 1)
        self._careful = scoring(choosing, steps)
        self._confirm = scoring(self._confirming, steps)

    def best(self, start: Candidate) -> Candidate:
        """Layers, embedding and residual first: until they fit, nothing else shows."""
        found = self._fine(max([start, self._coarse(start)], key=lambda r: self._careful(r).mean))
        if not self.uses_the_target(found):  # the climb may have begun with the wrong switches
            others = map(self._coarse_taps, self._switches(start))
            found = self._fine(max([found, *others], key=lambda r: self._careful(r).mean))
        return found

    def confirmed(self, found: Candidate, declared: Candidate) -> Candidate:
        """Takes back each change that does not prove itself on the texts that did not choose it."""
        for name in vars(declared):
            without = found.but(**{name: getattr(declared, name)})
            if self._confirm(found).lead_over(self._confirm(without)) < CONFIRMED:
                found = without
        return found

    def uses_the_target(self, candidate: Candidate) -> bool:
        """A head for another model can still guess from the tokens, but not from these states."""
        blind = self._scorer.score(candidate, self._confirming, self._steps, scrambled=True)
        return self._confirm(candidate).lead_over(blind) >= 2 * CONFIRMED

    def _coarse(self, candidate: Candidate) -> Candidate:
        while True:
            joint = (s for shifted in self._shifts(candidate) for s in self._switches(shifted))
            better = self._coarse_taps(self._quickly_best([candidate, *joint]))
            if self._quick(better).mean <= self._quick(candidate).mean:
                return candidate
            candidate = better

    def _coarse_taps(self, start: Candidate) -> Candidate:
        """Every layer in every place. A wrong one drowns the rest, so the best move goes first."""
        candidate, layers = start, range(self._options.last_boundary + 1)
        while True:
            better = self._quickly_best([candidate, *self._moves(candidate, lambda _: layers)])
            if better == candidate:
                break
            candidate = better
        # Neighbouring layers are alike, so the climb can end with two of them equal or swapped.
        near = itertools.product(*(range(tap - 1, tap + 2) for tap in sorted(candidate.taps)))
        mended = [] if candidate.is_servable else [candidate.but(taps=taps) for taps in near]
        return self._quickly_best([start, *filter(self._is_possible, [candidate, *mended])])

    def _fine(self, candidate: Candidate) -> Candidate:
        while True:
            better = max(self._neighbours(candidate), key=lambda r: self._careful(r).mean)
            if self._careful(better).lead_over(self._careful(candidate)) < _WORTH_A_MOVE:
                return candidate
            candidate = better

    def _neighbours(self, candidate: Candidate) -> Iterator[Candidate]:
        yield from self._switches(candidate)
        yield candidate.but(norm_output=not candidate.norm_output)
        yield candidate.but(sliding_window=None)
        for theta, scaling in itertools.product(self._options.thetas, self._options.scalings):
            yield candidate.but(rope_theta=theta, rope_scaling=scaling)
        yield from filter(self._is_possible, self._moves(candidate, lambda tap: (tap - 1, tap + 1)))

    def _switches(self, candidate: Candidate) -> Iterator[Candidate]:
        for embedding, on in itertools.product(self._options.embeddings, (False, True)):
            yield candidate.but(embedding=embedding, norm_before_residual=on)

    def _shifts(self, candidate: Candidate) -> Iterator[Candidate]:
        shifted = (
            candidate.but(taps=tuple(tap + by for tap in candidate.taps)) for by in (0, -1, 1)
        )
        return filter(self._is_possible, shifted)

    def _moves(
        self, candidate: Candidate, to: Callable[[int], Iterable[int]]
    ) -> Iterator[Candidate]:
        taps = candidate.taps
        for place, tap in enumerate(taps):
            for layer in to(tap):
                yield candidate.but(taps=(*taps[:place], layer, *taps[place + 1 :]))

    def _is_possible(self, candidate: Candidate) -> bool:
        in_range = all(0 <= tap <= self._options.last_boundary for tap in candidate.taps)
        return in_range and candidate.is_servable

    def _quickly_best(self, candidates: Iterable[Candidate]) -> Candidate:
        return max(candidates, key=lambda candidate: self._quick(candidate).mean)


@dataclass(frozen=True)
class LongContext:
    tokens: int = 0
    accept_length_by_window: dict[str, float] = field(default_factory=dict)  # by `name_of`
    skipped: str | None = None  # why nothing was measured


def name_of(window: Window) -> str:
    return str(window or "none")


def find_window(
    scorer: Scorer,
    candidate: Candidate,
    chat: LongChat,
    texts: Sequence[Text],
    steps: int,
    on_score: Callable[[], None],
) -> tuple[Window, LongContext]:
    """The one that helps most late in a long chat, and costs short prompts nothing."""
    tokens, declared = len(chat.sample.tokens), candidate.recommended_window
    largest = min(chat.sample.prompt_length, (candidate.sliding_window or tokens) - 1)
    sizes = {SMALLEST_WINDOW << k for k in range((largest // SMALLEST_WINDOW).bit_length())}
    longest_text = max(len(text.tokens) for text in texts)

    def late(window: Window) -> Counts:
        on_score()
        counts = scorer.accepted(candidate.but(recommended_window=window), chat.sample, steps)
        return [[min(counts[at], turn.stop - at) for at in turn] for turn in chat.answers]

    @functools.cache
    def early(window: Window) -> float:
        if window and window >= longest_text and not candidate.sliding_window:
            return early(None)
        return accept_length(scorer.rounds(candidate.but(recommended_window=window), texts, steps))

    windows = [None, *sorted(sizes | ({declared} if declared else set()))]
    counts = {window: late(window) for window in windows}
    lengths = {name_of(window): _accept_length(each) for window, each in counts.items()}
    return choose_window(counts, early, declared), LongContext(tokens, lengths)


def choose_window(
    late: Mapping[Window, Counts], early: Callable[[Window], float], declared: Window
) -> Window:
    """Half of the turns choose, and the others confirm. `early` is the prompts' accept length."""
    start = None if early(None) >= LEAST_GAIN * early(declared) else declared
    harmless = [window for window in late if early(window) >= early(start)]
    scores = {window: 1 + _score(late[window][::2]).mean for window in harmless}
    # The widest of equals, which leaves the most prompts as they are.
    best = max(
        (window for window in harmless if scores[window] >= _AS_GOOD * max(scores.values())),
        key=lambda window: window or float("inf"),
    )
    is_confirmed = _score(late[best][1::2]).lead_over(_score(late[start][1::2])) >= CONFIRMED
    gains = _accept_length(late[best]) >= LEAST_GAIN * _accept_length(late[start])
    return best if is_confirmed and gains else start


def _score(turns: Counts) -> Score:
    return Score(torch.tensor([float(count) for turn in turns for count in turn]))


def _accept_length(turns: Counts) -> float:
    return accept_length([list(walk(turn, 0)) for turn in turns])
