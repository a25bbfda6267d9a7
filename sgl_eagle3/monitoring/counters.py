"""Drafted and accepted tokens, by position and by who proposed them."""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

HEAD, LOOKUP = SOURCES = ("head", "lookup")
_RECENT_STEPS = 512
_LATEST_STEPS = 64

Draft = tuple[str, int]  # its source, and its position: 1 follows the text's last token


class RequestStep(NamedTuple):
    """One request's part in one decode step."""

    drafted: Sequence[Draft]
    accepted: Sequence[Draft]
    is_first_choice_right: bool | None  # the head's, verified or not; None if the head rested


class _Step(NamedTuple):
    rounds: int
    tokens: int
    has_drafts: bool


class DraftCounters:
    def __init__(self) -> None:
        self.rounds = 0
        self.drafted: Counter[Draft] = Counter()
        self.accepted: Counter[Draft] = Counter()
        self._recent: deque[_Step] = deque(maxlen=_RECENT_STEPS)

    def add(self, rounds: Sequence[RequestStep], beyond_ends: int = 0) -> None:
        """Those of one step, and the tokens that it made after an answer had ended."""
        accepted = [draft for each in rounds for draft in each.accepted]
        self.rounds += len(rounds)
        self.drafted.update(chain.from_iterable(each.drafted for each in rounds))
        self.accepted.update(accepted)
        has_drafts = any(each.drafted for each in rounds)
        tokens = len(rounds) + len(accepted) - beyond_ends
        self._recent.append(_Step(len(rounds), tokens, has_drafts))

    def forget_recent(self) -> None:
        self._recent.clear()

    @property
    def accept_length(self) -> float | None:
        """Tokens for each round of the recent steps, those without drafts included."""
        rounds = sum(step.rounds for step in self._recent)
        return sum(step.tokens for step in self._recent) / rounds if rounds else None

    @property
    def rarely_drafts(self) -> bool:
        """A governor that has stepped aside still tries a draft now and then."""
        latest = list(self._recent)[-_LATEST_STEPS:]
        return 4 * sum(step.has_drafts for step in latest) < len(latest)

    def to_json(self) -> dict[str, Any]:
        positions = range(1, 1 + max((position for _, position in self.drafted), default=0))

        def table(counts: Counter[Draft]) -> dict[str, list[int]]:
            return {source: [counts[source, at] for at in positions] for source in SOURCES}

        return {
            "rounds": self.rounds,
            "drafted": table(self.drafted),
            "accepted": table(self.accepted),
            "accept_length": self.accept_length,
        }
