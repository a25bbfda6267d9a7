"""From timed turns to figures: an engine's speed and acceptance, and how far two differ."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sgl_eagle3.bench.turns import Turn
from sgl_eagle3.intervals import Interval, bootstrap
from sgl_eagle3.servers.client import Answer, Completion

Clock = Callable[[Turn], tuple[int, float]]  # a turn's tokens, and the seconds that they took

_FEWEST_SAMPLES_FOR_INTERVAL = 4


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    speedup: float
    speedup_interval: Interval | None
    tokens_per_second_per_repeat: list[float]
    speedup_per_repeat: list[float]
    median_tokens_per_second: float
    median_speedup: float


def wall_clock(turn: Turn) -> tuple[int, float]:
    return turn.tokens, turn.seconds


def decode_clock(turn: Turn) -> tuple[int, float]:
    """What one request sees after its first token."""
    seconds = sum(answer.seconds - answer.first_token_seconds for answer in turn.answers)
    return turn.tokens - len(turn.answers), seconds


def speed_of(turns: Sequence[Turn], baseline: Sequence[Turn], clock: Clock = wall_clock) -> Speed:
    """Both lists hold one engine's turns at the same load."""
    own, others = _by_repeat(turns, clock), _by_repeat(baseline, clock)
    groups = _by_group(turns, clock), _by_group(baseline, clock)
    return Speed(
        tokens_per_second=rate(turns, clock),
        speedup=rate(turns, clock) / rate(baseline, clock),
        speedup_interval=_paired_interval(*groups, np.divide),
        tokens_per_second_per_repeat=own.tolist(),
        speedup_per_repeat=(own / others).tolist(),
        median_tokens_per_second=float(np.median(own)),
        median_speedup=float(np.median(own / others)),
    )


def rate(turns: Sequence[Turn], clock: Clock = wall_clock) -> float:
    tokens, seconds = map(sum, zip(*map(clock, turns), strict=True))
    return tokens / seconds if seconds else 0


def _by_group(turns: Sequence[Turn], clock: Clock = wall_clock) -> np.ndarray:
    """[group, (tokens, seconds)]. The repeats of a group are not independent, and stay together."""
    totals = np.zeros((1 + max(turn.group for turn in turns), 2))
    for turn in turns:
        totals[turn.group] += clock(turn)
    return totals


def _by_prompt(turns: Sequence[Turn]) -> np.ndarray:
    """[prompt, (tokens, steps)]. Unlike time, these can be told apart within a group."""
    totals: defaultdict[tuple[int, int], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for turn in turns:
        for place, answer in enumerate(turn.answers):
            totals[turn.group, place] += (_verified_tokens(answer), answer.verify_steps)
    return np.array(list(totals.values()))


def _by_repeat(turns: Sequence[Turn], clock: Clock) -> np.ndarray:
    """The rate of each pass."""
    repeats = sorted({turn.repeat for turn in turns})
    return np.array([rate([turn for turn in turns if turn.repeat == n], clock) for n in repeats])


def _paired_interval(own: np.ndarray, others: np.ndarray, compare: np.ufunc) -> Interval | None:
    """On two pooled rates. Both are [sample, (numerator, denominator)]."""
    pairs = np.hstack([own, others])
    pairs = pairs[(pairs > 0).all(1)]
    if len(pairs) < _FEWEST_SAMPLES_FOR_INTERVAL:
        return None
    return bootstrap(pairs, lambda a, per_a, b, per_b: compare(a / per_a, b / per_b))


@dataclass(frozen=True)
class Figures(Speed):
    server: str
    answers: str  # ordinary or looping
    concurrency: int
    decode: Speed | None
    first_token_ms: float
    per_token_ms: float | None
    accept_length: float | None
    acceptance_by_position: list[float]
    tokens: int
    outputs: int
    equal_outputs: int | None  # of those that were not sampled, if there are any
    sampled_outputs: int = 0
    shape: str | None = None  # of its drafts


def summarize(
    turns: Sequence[Turn], baseline: Sequence[Turn], kind: str, concurrency: int
) -> Figures:
    """Both lists hold one engine's turns at the same load."""
    answers, expected = _answers_of(turns), _answers_of(baseline)
    # Every pass needs tokens after the first to time.
    decodes = all(_by_repeat(side, decode_clock).all() for side in (turns, baseline))
    later = [
        (each.seconds - each.first_token_seconds) / (len(each.token_ids) - 1)
        for each in answers
        if len(each.token_ids) > 1
    ]
    pairs = zip(answers, expected, strict=True)
    equal = [own.token_ids == other.token_ids for own, other in pairs if not own.is_sampled]
    return Figures(
        **vars(speed_of(turns, baseline)),
        server=turns[0].engine,
        answers=kind,
        concurrency=concurrency,
        decode=speed_of(turns, baseline, decode_clock) if decodes else None,
        first_token_ms=1000 * float(np.median([each.first_token_seconds for each in answers])),
        per_token_ms=1000 * float(np.median(later)) if later else None,
        accept_length=accept_length(answers),
        acceptance_by_position=_acceptance_by_position(answers),
        tokens=sum(turn.tokens for turn in turns),
        outputs=len(answers),
        equal_outputs=sum(equal) if equal else None,
        sampled_outputs=len(answers) - len(equal),
    )


def _answers_of(turns: Sequence[Turn]) -> list[Answer]:
    return [answer for turn in turns for answer in turn.answers]


def accept_length(answers: Sequence[Completion]) -> float | None:
    """Tokens per verification, pooled so that short answers do not weigh more."""
    steps = sum(each.verify_steps for each in answers)
    return sum(map(_verified_tokens, answers)) / steps if steps else None


def _verified_tokens(answer: Completion) -> int:
    """An answer's first token comes from the prefill."""
    return len(answer.token_ids) - 1 if answer.verify_steps else 0


def _acceptance_by_position(answers: Sequence[Answer]) -> list[float]:
    """Of the steps that accepted all drafts before a position, the share that accepted it too."""
    columns = itertools.zip_longest(*(each.steps_by_accepted for each in answers), fillvalue=0)
    counts = [sum(column) for column in columns]
    reached = [sum(counts[position:]) for position in range(len(counts))]
    return [after / before for before, after in itertools.pairwise(reached) if before]


@dataclass(frozen=True)
class Difference:
    head: float
    other: float
    difference: float
    interval: Interval | None


@dataclass(frozen=True)
class HeadDifference:
    answers: str
    concurrency: int
    tokens_per_second: Difference
    accept_length: Difference | None  # None unless both verified a draft


def head_difference(
    head: Sequence[Turn], other: Sequence[Turn], kind: str, concurrency: int
) -> HeadDifference:
    interval = _paired_interval(_by_group(head), _by_group(other), np.subtract)
    speed = Difference(rate(head), rate(other), rate(head) - rate(other), interval)
    own, others = accept_length(_answers_of(head)), accept_length(_answers_of(other))
    if own is None or others is None:
        return HeadDifference(kind, concurrency, speed, None)
    interval = _paired_interval(_by_prompt(head), _by_prompt(other), np.subtract)
    return HeadDifference(kind, concurrency, speed, Difference(own, others, own - others, interval))
