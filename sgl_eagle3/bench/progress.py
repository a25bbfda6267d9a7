"""Says on standard error what a comparison is waiting for."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn, track
from rich.text import Text

from sgl_eagle3.bench.rounds import Engine, Load, Turn, alternate

_SECONDS_BETWEEN_LINES = 10

T = TypeVar("T")


def announce(text: str) -> None:
    Console(stderr=True).print(Text(text), soft_wrap=True)


@contextlib.contextmanager
def waiting_for(names: Sequence[str]) -> Iterator[None]:
    announce(f"Starting {', '.join(names)}. This can take a few minutes.")
    console, columns = Console(stderr=True), (SpinnerColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        progress.add_task("", total=None)
        yield


def counted(steps: Iterable[T], description: str, total: int) -> Iterator[T]:
    """A bar on a terminal. A pipe or a log, which shows none, gets a line now and then."""
    console = Console(stderr=True)
    if console.is_interactive:
        # Drawing during a turn would take CPU time from it.
        yield from track(
            steps, description, total, console=console, auto_refresh=False, transient=True
        )
        return
    announce(f"{description}.")
    last = time.monotonic()
    for done, step in enumerate(steps, start=1):
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            announce(f"  {done} of {total}")
            last = time.monotonic()
        yield step


def take_turns(engines: Sequence[Engine], load: Load, description: str) -> dict[str, list[Turn]]:
    """Each engine's turns, by its name."""
    turns: dict[str, list[Turn]] = {engine.name: [] for engine in engines}
    total = len(load.groups) * load.repeats * len(engines)
    for turn in counted(alternate(engines, load), description, total):
        turns[turn.engine].append(turn)
    return turns
