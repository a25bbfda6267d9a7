"""Runs a stage within its time, and keeps each case's outcome so that a rerun goes on from it."""

import contextlib
import json
import signal
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any

import machine

Facts = dict[str, Any]  # a case fails if it raises, or lists `problems`; it may say why `skipped`
Work = Generator[Callable[[], Facts], None, None]

PASSED, FAILED, SKIPPED, CUT_OFF = "passed", "failed", "skipped", "cut off"


@dataclass(frozen=True)
class Stage:
    name: str
    purpose: str
    cases: Sequence[str]
    # Given the cases that are left, it yields each one's work in turn, and holds their servers.
    work: Callable[[list[str]], Work]

    @classmethod
    def of(cls, name: str, purpose: str, cases: dict[str, Callable[[], Facts]]) -> "Stage":
        """For cases that share nothing."""
        return cls(name, purpose, list(cases), lambda left: (cases[case] for case in left))


class OutOfTime(BaseException):
    """Not an Exception, which the case in progress would take for its own failure."""


class Ledger:
    def __init__(self, name: str, inputs: Facts) -> None:
        self._name, self.path = name, machine.RESULTS / f"{name}.json"
        self.report: Facts = {"inputs": inputs, "stages": {}}
        if self.path.exists():
            self.report = json.loads(self.path.read_text())
        self._inputs = inputs
        self.outcomes: dict[str, dict[str, Facts]] = self.report["stages"]

    def results(self, stage: Stage) -> dict[str, str | None]:
        known = self.outcomes.get(stage.name, {})
        return {case: known.get(case, {}).get("result") for case in stage.cases}

    def has_passed(self, stage: Stage) -> bool:
        return set(self.results(stage).values()) <= {PASSED, SKIPPED}

    def save(self, **more: Any) -> None:
        self.report |= more
        machine.RESULTS.mkdir(parents=True, exist_ok=True)
        machine.save(self._name, self.report)

    def run(self, stage: Stage, seconds: float, retry: bool = False) -> bool:
        """Whether it ended in time."""
        if self.report["inputs"] != self._inputs:
            sys.exit(
                f"{self.path} was begun with {self.report['inputs']}; "
                "give the same, or another folder in BENCHMARK_RESULTS"
            )
        before = self.results(stage)
        settled = (PASSED,) if retry else (PASSED, FAILED)
        left = [case for case in stage.cases if before[case] not in settled]
        if not left:
            return True
        first = left[0]
        try:
            with _limit(seconds), contextlib.closing(stage.work(list(left))) as work:
                for case in work:
                    self._record(stage, left[0], _attempt(case))
                    left.pop(0)
        except OutOfTime:
            # A case that hangs must not keep those after it from ever running.
            if left and left[0] == first and before[first] == CUT_OFF:
                self._record(stage, first, {"problems": ["ran out of time twice"]})
            elif left:
                self._record(stage, left[0], {"result": CUT_OFF})
            return False
        except Exception as error:  # in what the cases share
            facts = _failure(error)
            for case in left:
                self._record(stage, case, facts)
        return True

    def _record(self, stage: Stage, case: str, facts: Facts) -> None:
        result = FAILED if facts.get("problems") else SKIPPED if "skipped" in facts else PASSED
        outcome = self.outcomes.setdefault(stage.name, {})[case] = {"result": result} | facts
        self.save()
        print(f"{stage.name}: {case}: {outcome['result']}", flush=True)


def chosen(stages: Sequence[Stage], patterns: Sequence[str]) -> list[Stage]:
    for pattern in patterns:
        if not any(fnmatch(stage.name, pattern) for stage in stages):
            sys.exit(f"no stage is called {pattern}; there are {', '.join(s.name for s in stages)}")
    return [stage for stage in stages if any(fnmatch(stage.name, each) for each in patterns)]


def problems(checks: dict[str, object]) -> Facts:
    """`checks` says for each possible problem whether it is present."""
    return {"problems": [problem for problem, is_present in checks.items() if is_present]}


def _attempt(case: Callable[[], Facts]) -> Facts:
    start = time.monotonic()
    try:
        facts = case()
    except Exception as error:
        facts = _failure(error)
    return facts | {"seconds": round(time.monotonic() - start, 1)}


def _failure(error: Exception) -> Facts:
    traceback.print_exception(error)
    return {"problems": [f"{type(error).__name__}: {error}"]}


@contextlib.contextmanager
def _limit(seconds: float) -> Iterator[None]:
    def stop(_number: int, _frame: object) -> None:
        raise OutOfTime

    earlier = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
