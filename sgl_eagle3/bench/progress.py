"""Says on standard error what a comparison is waiting for."""

import contextlib
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn, track
from rich.text import Text

from sgl_eagle3.bench.rounds import Engine, Load, Turn, alternate


def announce(text: str) -> None:
    Console(stderr=True).print(Text(text), soft_wrap=True)


@contextlib.contextmanager
def waiting_for(names: Sequence[str]) -> Iterator[None]:
    announce(f"Starting {', '.join(names)}. This can take a few minutes.")
    console, columns = Console(stderr=True), (SpinnerColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:
        progress.add_task("", total=None)
        yield


def take_turns(engines: Sequence[Engine], load: Load, description: str) -> dict[str, list[Turn]]:
    """Each engine's turns, by its name."""
    turns: dict[str, list[Turn]] = {engine.name: [] for engine in engines}
    for turn in track(
        alternate(engines, load),
        description,
        total=len(load.groups) * load.repeats * len(engines),
        console=Console(stderr=True),
        auto_refresh=False,  # drawing during a turn would take CPU time from it
        transient=True,
    ):
        turns[turn.engine].append(turn)
    return turns
