"""Finds the window that helps most late in a long chat, and costs short prompts nothing."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from sgl_eagle3.model.acceptance import accept_length, walk
from sgl_eagle3.probe.candidate import Candidate
from sgl_eagle3.probe.long_chat import LongChat
from sgl_eagle3.probe.scoring import Score, Scorer
from sgl_eagle3.probe.search import CONFIRMED, LEAST_GAIN
from sgl_eagle3.probe.texts import Text

# A smaller one would cut into ordinary prompts, of which the probe may have seen none.
SMALLEST_WINDOW = 512
SHORTEST_CHAT = 4 * SMALLEST_WINDOW

Window = int | None
Counts = Sequence[Sequence[int]]  # for each turn and answer token: the drafts that are accepted

_AS_GOOD = 0.99  # of the best score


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
    return accept_length([each for turn in turns for each in walk(turn, 0)])
